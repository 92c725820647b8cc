//! GraphQL reads: filters, pages and relationships.

use serde_json::{Value, json};

use crate::support::{App, Engine, SHOP, assert_contains};

on_every_database!(
    filters_select_the_same_rows,
    pages_are_sorted_and_counted,
    relationships_return_parents_and_pages_of_children,
    fragments_aliases_and_directives_shape_the_response,
    awkward_names_change_in_the_api_alone,
    hidden_tables_and_columns_are_absent,
    views_are_read_only,
);

const WORDS: &str = r"
    CREATE TABLE words (id {key}, word text, rank integer);
    INSERT INTO words (word, rank) VALUES ('apple', 3), ('Apple', 1), ('50%_off', NULL), ('a\b*[c', 2), (NULL, 2);";

async fn ids(app: &App, arguments: &str) -> Vec<i64> {
    let data = app.query(&format!("{{ words({arguments}) {{ data {{ id }} }} }}")).await.data();
    data["words"]["data"].as_array().unwrap().iter().map(|row| row["id"].as_i64().unwrap()).collect()
}

async fn filters_select_the_same_rows(engine: Engine) {
    let with_case = engine.pick("", "", "ALTER TABLE words CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_bin", "");
    let words = WORDS.replace(
        "word text",
        engine.pick("word text", "word text", "word text", "word text COLLATE Latin1_General_BIN2"),
    );
    let app = App::start(engine, &[&words, with_case].concat(), "").await;
    let cases: &[(&str, &[i64])] = &[
        ("rank: {_eq: 2}", &[4, 5]),
        ("rank: {_neq: 2}", &[1, 2]),
        ("rank: {_gt: 2}", &[1]),
        ("rank: {_gte: 2, _lt: 3}", &[4, 5]),
        (r#"rank: {_lte: "1"}"#, &[2]),
        ("rank: {_eq: 3000000000}", &[]),
        ("rank: {_in: [1, 3]}", &[1, 2]),
        ("rank: {_in: 1}", &[2]),
        ("rank: {_in: []}", &[]),
        ("rank: {_nin: [1, 3]}", &[4, 5]),
        ("rank: {_between: [1, 2]}", &[2, 4, 5]),
        ("rank: {_nbetween: [1, 2]}", &[1]),
        ("rank: {_null: true}", &[3]),
        ("rank: {_eq: null}", &[3]),
        ("word: {_null: false}", &[1, 2, 3, 4]),
        (r#"word: {_contains: "%_"}"#, &[3]),
        (r#"word: {_contains: "\\b*["}"#, &[4]),
        (r#"word: {_ncontains: "pp"}"#, &[3, 4]),
        (r#"word: {_starts_with: "a"}"#, &[1, 4]),
        (r#"word: {_nstarts_with: "a"}"#, &[2, 3]),
        (r#"word: {_ends_with: "le"}"#, &[1, 2]),
        (r#"word: {_nends_with: "le"}"#, &[3, 4]),
        (r#"word: {_like: "_pp%"}"#, &[1, 2]),
        (r#"word: {_nlike: "A%"}"#, &[1, 3, 4]),
        (r#"word: {_in: ["apple", "x' OR '1'='1"]}"#, &[1]),
        ("or: [{rank: {_eq: 1}}, {and: [{rank: {_eq: 2}}, {word: {_null: true}}]}]", &[2, 5]),
        ("or: []", &[]),
        (r#"_primaryKey: ["4"]"#, &[4]),
    ];
    for (filter, expected) in cases {
        assert_eq!(ids(&app, &format!("filter: {{{filter}}}")).await, *expected, "{filter}");
    }
    assert_eq!(ids(&app, r#"_primaryKey: ["2"]"#).await, [2]);
    let many: String = (3..3000).map(|rank| format!("{{rank: {{_eq: {rank}}}}}")).collect();
    assert_eq!(ids(&app, &format!("filter: {{or: [{many}]}}")).await, [1]);
    for filter in [
        "rank: {_between: [1]}",
        "rank: {_gt: null}",
        "rank: {_in: [null]}",
        r#"rank: {_eq: "x"}"#,
        r#"word: {_like: "a\\"}"#,
    ] {
        app.query(&format!("{{ words(filter: {{{filter}}}) {{ total }} }}")).await.error("BAD_INPUT");
    }
}

async fn pages_are_sorted_and_counted(engine: Engine) {
    let app = App::start(engine, WORDS, "words { default-limit: 4 }").await;
    assert_eq!(ids(&app, "sort: [rank_asc], limit: 9").await, [2, 4, 5, 1, 3]);
    assert_eq!(ids(&app, "sort: [rank_desc, id_desc]").await, [3, 1, 5, 4]);
    assert!(ids(&app, "limit: 0").await.is_empty());
    assert_eq!(
        app.query("{ words(offset: 3, filter: {id: {_gt: 1}}) { total offset limit data { id } } }").await.data(),
        json!({"words": {"total": 4, "offset": 3, "limit": 4, "data": [{"id": 5}]}})
    );
    app.query("{ words(limit: -1) { total } }").await.error("BAD_INPUT");
}

async fn relationships_return_parents_and_pages_of_children(engine: Engine) {
    let rows = "INSERT INTO customers (name) VALUES ('a'), ('b');
        INSERT INTO orders (customer_id) VALUES (1), (1), (NULL);
        INSERT INTO order_items (order_id, sku) VALUES (1, 'x'), (2, 'p'), (1, 'y'), (2, 'q'), (1, 'z'), (1, NULL);";
    let app = App::start(engine, &[SHOP, rows].concat(), "").await;
    let items =
        "order_items(sort: [sku_desc], offset: 1, limit: 1, filter: {sku: {_null: false}}) { total data { sku } }";
    let order = |name: Value, total: i32, skus: Value| json!({"customers": name, "order_items": {"total": total, "data": skus}});
    let customer = json!({"name": "a", "orders": {"total": 2}});
    assert_eq!(
        app.query(&format!("{{ orders {{ data {{ customers {{ name orders {{ total }} }} {items} }} }} }}"))
            .await
            .data()["orders"]["data"],
        json!([
            order(customer.clone(), 3, json!([{"sku": "y"}])),
            order(customer, 2, json!([{"sku": "p"}])),
            order(json!(null), 0, json!([]))
        ])
    );
    assert_eq!(
        app.query(&format!(
            "{{ orders(limit: 1) {{ data {{ {items} }} }} none: orders(limit: 0) {{ data {{ {items} }} }} }}"
        ))
        .await
        .data(),
        json!({"orders": {"data": [{"order_items": {"total": 3, "data": [{"sku": "y"}]}}]}, "none": {"data": []}})
    );
}

async fn fragments_aliases_and_directives_shape_the_response(engine: Engine) {
    let app = App::start(engine, WORDS, "").await;
    let query = "query($no: Boolean = false, $limit: Int!) { __typename
        page: words(limit: $limit) { __typename data { b: word ...Rest } }
        page: words(limit: $limit) { data { id @include(if: $no) ... @skip(if: $no) { a: word } } } }
        fragment Rest on words { __typename rank }";
    assert_eq!(
        app.with_variables(query, r#"{"limit": 1}"#).await.text,
        r#"{"data":{"__typename":"Query","page":{"__typename":"words_paged","data":[{"b":"apple","__typename":"words","rank":3,"a":"apple"}]}}}"#
    );
    assert_contains(&app.query(query).await.error("BAD_INPUT"), &["$limit"]);
}

async fn awkward_names_change_in_the_api_alone(engine: Engine) {
    let schema = r#"
        CREATE TABLE "odd ""table'" ("1st key" {key}, "unit price" integer, unit_price integer, "or" text, "__é'\x" text, "名前" text);
        CREATE TABLE "Query" (id {key}, boss integer REFERENCES "Query");
        CREATE TABLE "Query_batch" (id {key}, a integer REFERENCES "Query", b integer REFERENCES "Query");"#;
    let app = App::start(engine, schema, r#""odd ""table'" { emit-events: insert }"#).await;
    let insert = r#"odd__table_(insert: {unit_price_2: 1, unit_price: 2, or_2: "x", _x: "y", _u540d524d: "z"})"#;
    app.write_one(insert).await;
    app.mutate(&format!(
        "a: {insert} __typename b: Query(insert: {{}}) c: Query(insert: {{boss: 1}}) d: Query_batch(insert: {{b: 2}})"
    ))
    .await
    .data();
    let events = app.events().await;
    assert_eq!(events.len(), 2);
    for (event, key) in events.iter().zip(1..) {
        assert_eq!(event["source"], app.db.expand_schema("{schema}.odd%20%22table%27"));
        assert_eq!(
            event["data"],
            json!({"1st key": key, "unit price": 1, "unit_price": 2, "or": "x", "__é'\\x": "y", "名前": "z"})
        );
    }
    let links = "{ Query_batch { data { Query_by_a { id } Query_by_b { Query { Query_children { total } } } } } }";
    assert_eq!(
        app.query(links).await.data()["Query_batch"]["data"],
        json!([{"Query_by_a": null, "Query_by_b": {"Query": {"Query_children": {"total": 1}}}}])
    );
}

async fn hidden_tables_and_columns_are_absent(engine: Engine) {
    let rules = "* { visibility: hidden } customers, orders { visibility: visible; emit-events: insert }
        {schema}.*.email, {schema}.orders.customer_id { visibility: hidden }";
    let app = App::start(engine, SHOP, rules).await;
    let schema = app
        .query("{ __schema { types { name fields { name } inputFields { name } enumValues { name } } } }")
        .await
        .text;
    assert_contains(&schema, &["customers_batch", "status_desc"]);
    for hidden in ["order_items", "email", "customer_id", "outbox", "afterword"] {
        assert!(!schema.contains(hidden), "{hidden}");
    }
    app.query("{ orders { data { customers { id } } } }").await.error("BAD_INPUT");
    for (query, variables) in [
        ("mutation($v: Insert_customers) { customers(insert: $v) }", r#"{"v": {"name": "a", "email": "b"}}"#),
        ("mutation($v: orders_sync_insert) { orders(sync: $v) }", r#"{"v": {"order_items": [{}]}}"#),
        (
            "query($v: TableFiltercustomersInput) { customers(filter: $v) { total } }",
            r#"{"v": {"email": {"_null": true}}}"#,
        ),
        ("query($v: [customersSortEnum!]) { customers(sort: $v) { total } }", r#"{"v": ["email_asc"]}"#),
    ] {
        app.with_variables(query, variables).await.error("BAD_INPUT");
    }
    app.write_one(r#"customers(insert: {name: "a"})"#).await;
    app.write_one(r#"customers(sync: {name: "b"})"#).await;
    assert_eq!(app.payloads().await, json!([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]));
}

async fn views_are_read_only(engine: Engine) {
    let schema = [WORDS, "CREATE VIEW ranked AS SELECT word, rank FROM words WHERE rank < 2"].concat();
    let app = App::start(engine, &schema, "* { emit-events: insert }").await;
    assert_eq!(app.query("{ ranked { data { word } } }").await.data()["ranked"]["data"], json!([{"word": "Apple"}]));
    app.mutate(r#"ranked(insert: {word: "x"})"#).await.error("BAD_INPUT");
}
