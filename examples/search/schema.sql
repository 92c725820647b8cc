CREATE TABLE orders (id integer PRIMARY KEY, customer text NOT NULL);
CREATE TABLE order_lines (
  id integer PRIMARY KEY,
  order_id integer NOT NULL REFERENCES orders ON DELETE CASCADE,
  product text NOT NULL
);
CREATE INDEX ON order_lines (order_id);

INSERT INTO orders VALUES (1, 'First'), (2, 'Second');
INSERT INTO order_lines VALUES (1, 1, 'teapot'), (2, 1, 'saucer');
