-- read: max_id
SELECT TOP (1) t.id FROM "app"."__outbox" t WHERE t.id IS NOT NULL ORDER BY t.id DESC

-- read: unread_from
SELECT TOP (@P2) t."id", CAST(t."aggregate" AS nvarchar(max)), CAST(t."op" AS nvarchar(max)), CAST(t."payload" AS nvarchar(max)), CAST(t."tenant" AS nvarchar(max)), t."created_at", CAST(t."afterword_details" AS nvarchar(max)), CASE WHEN t.state = 'pending_hold' THEN 1 ELSE 0 END, t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "app"."__outbox" AS t WHERE t.id >= @P1 AND dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' AND (SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id = t.id AND (d.sink_id + 0 IN (5) OR d.sink_id + 0 = -4450840375673487157 AND d.finished LIKE '1%')) IS NULL ORDER BY t.id
-- @P1: Integer(1)
-- @P2: Integer(100)

-- read: unread_in_gaps
SELECT TOP (@P2) t."id", CAST(t."aggregate" AS nvarchar(max)), CAST(t."op" AS nvarchar(max)), CAST(t."payload" AS nvarchar(max)), CAST(t."tenant" AS nvarchar(max)), t."created_at", CAST(t."afterword_details" AS nvarchar(max)), CASE WHEN t.state = 'pending_hold' THEN 1 ELSE 0 END, t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, j.n FROM OPENJSON(@P3) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) g CROSS APPLY (SELECT TOP (@P2) t.* FROM "app"."__outbox" AS t WHERE t.id BETWEEN g.c0 AND g.c1 AND dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' AND (SELECT coalesce(sum(CASE WHEN d.sink_id = -4450840375673487157 THEN 2 ELSE 1 END), 0) FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id = t.id AND (d.sink_id + 0 IN (5, 6) OR d.sink_id + 0 = -4450840375673487157 AND d.finished LIKE '1_1%')) < 2 AND NOT (t.id = @P1) ORDER BY t.id) t ORDER BY t.id
-- @P1: Integer(2)
-- @P2: Integer(100)
-- @P3: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"9\"}]")

-- read: pending_rows
SELECT t."id", CAST(t."aggregate" AS nvarchar(max)), CAST(t."op" AS nvarchar(max)), CAST(t."payload" AS nvarchar(max)), CAST(t."tenant" AS nvarchar(max)), t."created_at", CAST(t."afterword_details" AS nvarchar(max)), CASE WHEN t.state = 'pending_hold' THEN 1 ELSE 0 END, t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "app"."__outbox" AS t WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' ORDER BY t.id
-- @P1: Text("[1,2]")

-- read: delivery_rows
SELECT d.event_id, d.sink_id, d.state, d.attempts, d.finished FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id BETWEEN @P1 AND @P2 AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P3 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id)
-- @P1: Integer(1)
-- @P2: Integer(2)
-- @P3: Text("__outbox")

-- read: delivery_rows
SELECT d.event_id, d.sink_id, d.state, d.attempts, d.finished FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P2 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id)
-- @P1: Text("[1,3]")
-- @P2: Text("__outbox")

-- read: claims_by
SELECT event_id, sinks FROM "app"."__afterword_claims" WHERE event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND event_id IS NOT NULL
-- @P1: Text("[1,2]")

-- read: store_claims
UPDATE t SET sinks = excluded.sinks FROM "app"."__afterword_claims" AS t WITH (FORCESEEK), (SELECT c0, c1 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS nvarchar(4000)) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) m) AS excluded (event_id, sinks) WHERE t.event_id = excluded.event_id; INSERT INTO "app"."__afterword_claims" (event_id, sinks) SELECT event_id, sinks FROM (SELECT c0, c1 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS nvarchar(4000)) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) m) AS excluded (event_id, sinks) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_claims" AS t WITH (FORCESEEK) WHERE t.event_id = excluded.event_id)
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\",5,\"}]")

-- record: lock_events
SELECT t.id, CASE WHEN dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' THEN 1 ELSE 0 END FROM "app"."__outbox" AS t WITH (FORCESEEK, UPDLOCK, ROWLOCK) WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) ORDER BY t.id
-- @P1: Text("[1,2]")

-- record: store_deliveries
UPDATE t SET key_hash = excluded.key_hash, attempts = excluded.attempts, failures = excluded.failures, backoff_ms = excluded.backoff_ms, due_ms = excluded.due_ms, state = excluded.state, error = excluded.error FROM "app"."__afterword_deliveries" AS t WITH (FORCESEEK), (SELECT @P2, 1, c0, c1, c2, c3, c4, c5, c6, c7 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, CAST(j.c4 AS bigint) AS c4, CAST(j.c5 AS bigint) AS c5, CAST(j.c6 AS nvarchar(4000)) AS c6, CAST(j.c7 AS nvarchar(4000)) AS c7, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000), c5 nvarchar(4000), c6 nvarchar(4000), c7 nvarchar(4000)) j) m) AS excluded (sink_id, tracked, event_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error) WHERE t.event_id = excluded.event_id AND t.sink_id = excluded.sink_id; INSERT INTO "app"."__afterword_deliveries" (sink_id, tracked, event_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error) SELECT sink_id, tracked, event_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error FROM (SELECT @P2, 1, c0, c1, c2, c3, c4, c5, c6, c7 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, CAST(j.c4 AS bigint) AS c4, CAST(j.c5 AS bigint) AS c5, CAST(j.c6 AS nvarchar(4000)) AS c6, CAST(j.c7 AS nvarchar(4000)) AS c7, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000), c5 nvarchar(4000), c6 nvarchar(4000), c7 nvarchar(4000)) j) m) AS excluded (sink_id, tracked, event_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_deliveries" AS t WITH (FORCESEEK) WHERE t.event_id = excluded.event_id AND t.sink_id = excluded.sink_id)
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"-3\",\"c2\":\"0\",\"c3\":\"0\",\"c4\":\"0\",\"c6\":\"waiting\"}]")
-- @P2: Integer(5)

-- record: store_summaries
UPDATE t SET finished = excluded.finished FROM "app"."__afterword_deliveries" AS t WITH (FORCESEEK), (SELECT c0, -4450840375673487157, 0, 'accepted', c1 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS nvarchar(4000)) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) m) AS excluded (event_id, sink_id, key_hash, state, finished) WHERE t.event_id = excluded.event_id AND t.sink_id = excluded.sink_id; INSERT INTO "app"."__afterword_deliveries" (event_id, sink_id, key_hash, state, finished) SELECT event_id, sink_id, key_hash, state, finished FROM (SELECT c0, -4450840375673487157, 0, 'accepted', c1 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS nvarchar(4000)) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) m) AS excluded (event_id, sink_id, key_hash, state, finished) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_deliveries" AS t WITH (FORCESEEK) WHERE t.event_id = excluded.event_id AND t.sink_id = excluded.sink_id)
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"101\"}]")

-- record: mark_dispatched
UPDATE t SET dispatched_at = SYSUTCDATETIME() FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed'
-- @P1: Text("[1,2]")

-- record: mark_dead
UPDATE t SET dead = 1 FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed'
-- @P1: Text("[1,2]")

-- record: raise_attempts
UPDATE t SET attempts = (SELECT max(d.attempts) FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id = t.id AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P2 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id)) FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' AND t.attempts < (SELECT max(d.attempts) FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id = t.id AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P2 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id))
-- @P1: Text("[1,2]")
-- @P2: Text("__outbox")

-- record: delete_obsolete_deliveries
DELETE d FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P2 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id) AND (d.state <> 'waiting' OR d.sink_id NOT IN (5)) AND (SELECT 1 FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id = d.event_id AND (t.dead = 1 OR dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed')) IS NULL
-- @P1: Text("[1,2]")
-- @P2: Text("__outbox")

-- record: recorded_events_after
SELECT TOP (4096) event_id FROM "app"."__afterword_deliveries" d WHERE event_id > @P1 AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P2 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id) ORDER BY event_id
-- @P1: Integer(9)
-- @P2: Text("__outbox")

-- parking: parked_keys
SELECT k.c0, k.c1 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000)) j) k WHERE (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = k.c1 AND t.sink_id = k.c0 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id OFFSET 0 ROWS FETCH NEXT 1 ROWS ONLY) IS NOT NULL OR k.c2 = 1 AND (SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" AS b WHERE b.key_hash = k.c1 AND b.sink_id = k.c0 AND b.state = 'dead' AND b.event_id + 0 < 9223372036854775807 ORDER BY b.key_hash, b.sink_id) IS NOT NULL
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"5\",\"c1\":\"-3\",\"c2\":\"1\"}]")

-- parking: check_sinks
SELECT s.sink_id, coalesce((SELECT TOP (1) d.due_ms FROM "app"."__afterword_deliveries" d WHERE d.sink_id = s.sink_id AND d.due_ms IS NOT NULL ORDER BY d.due_ms), CASE WHEN s.dead_blocks = 1 THEN CASE WHEN (SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id = s.sink_id AND d.state = 'dead') IS NOT NULL THEN 9223372036854775807 END END), s.retried_ms, s.paused_ms FROM "app"."__afterword_sinks" s WHERE s.outbox = CAST(@P1 AS nvarchar(4000))
-- @P1: Text("__outbox")

-- parking: due_queue_heads
SELECT TOP (@P4) k.event_id, k.key_hash, k.attempts, k.failures, k.backoff_ms, k.replayed_ms, k.due_ms FROM "app"."__afterword_deliveries" AS k WHERE sink_id = 5 AND due_ms BETWEEN @P1 AND @P2 AND substring(CAST(@P3 AS nvarchar(4000)), CAST(key_hash & 63 AS integer) + 1, 1) = '1' AND 1 = 1 AND event_id + 0 = (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = k.key_hash AND t.sink_id = 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id OFFSET 0 ROWS FETCH NEXT 1 ROWS ONLY) AND NOT ((SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" AS b WHERE b.key_hash = k.key_hash AND b.sink_id = 5 AND b.state = 'dead' AND b.event_id + 0 < k.event_id ORDER BY b.key_hash, b.sink_id) IS NOT NULL) ORDER BY due_ms, event_id
-- @P1: Integer(0)
-- @P2: Integer(9)
-- @P3: Text("1010000000000000000000000000000000000000000000000000000000000000")
-- @P4: Integer(100)

-- parking: queue_ends
SELECT k.c0, coalesce((SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = k.c0 AND t.sink_id = 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id OFFSET @P1 ROWS FETCH NEXT 1 ROWS ONLY), 9223372036854775807) FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P2) WITH (n int, c0 nvarchar(4000)) j) k
-- @P1: Integer(7)
-- @P2: Text("[{\"n\":\"1\",\"c0\":\"-3\"}]")

-- parking: queues
SELECT t.event_id, t.key_hash, t.attempts, t.failures, t.backoff_ms, t.replayed_ms, t.due_ms FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) g CROSS APPLY (SELECT t.* FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id <= g.c1 AND t.state = 'waiting' AND NOT ((SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" AS b WHERE b.key_hash = t.key_hash AND b.sink_id = 5 AND b.state = 'dead' AND b.event_id + 0 < t.event_id ORDER BY b.key_hash, b.sink_id) IS NOT NULL)) t
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"-3\",\"c1\":\"9\"}]")

-- parking: queue_ends_behind_replays
SELECT k.c0, coalesce((SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = k.c0 AND t.sink_id = 5 AND t.state = 'waiting' AND (t.replayed_ms IS NULL OR t.failures > 0) ORDER BY t.key_hash, t.sink_id, t.event_id OFFSET @P1 ROWS FETCH NEXT 1 ROWS ONLY), 9223372036854775807) FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P2) WITH (n int, c0 nvarchar(4000)) j) k
-- @P1: Integer(7)
-- @P2: Text("[{\"n\":\"1\",\"c0\":\"-3\"}]")

-- parking: queues_behind_replays
SELECT t.event_id, t.key_hash, t.attempts, t.failures, t.backoff_ms, t.replayed_ms, t.due_ms FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) g CROSS APPLY (SELECT t.* FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id <= g.c1 AND t.state = 'waiting' AND (t.replayed_ms IS NULL OR t.failures > 0)) t
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"-3\",\"c1\":\"9\"}]")

-- parking: next_due_time
SELECT TOP (1) due_ms FROM "app"."__afterword_deliveries" WHERE sink_id = 5 AND due_ms > @P1 ORDER BY due_ms
-- @P1: Integer(9)

-- parking: make_queue_heads_due
UPDATE d SET due_ms = 0 FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE event_id IN (SELECT (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = k.c0 AND t.sink_id = 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id OFFSET 0 ROWS FETCH NEXT 1 ROWS ONLY) FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000)) j) k WHERE NOT ((SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" AS b WHERE b.key_hash = k.c0 AND b.sink_id = 5 AND b.state = 'dead' AND b.event_id + 0 < (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = k.c0 AND t.sink_id = 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id OFFSET 0 ROWS FETCH NEXT 1 ROWS ONLY) ORDER BY b.key_hash, b.sink_id) IS NOT NULL)) AND sink_id = 5 AND due_ms IS NULL
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"-3\"}]")

-- parking: make_queue_heads_due
UPDATE d SET due_ms = 0 FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE event_id IN (SELECT (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = k.c0 AND t.sink_id = 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id OFFSET 0 ROWS FETCH NEXT 1 ROWS ONLY) FROM (SELECT DISTINCT key_hash AS c0 FROM "app"."__afterword_deliveries" WHERE sink_id = 5 AND state = 'waiting') k WHERE NOT (1 = 0)) AND sink_id = 5 AND due_ms IS NULL

-- parking: recheck_holds
UPDATE d SET due_ms = 0 FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND d.due_ms + 0 = 9223372036854775807 AND (SELECT 1 FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id = d.event_id AND t.state = 'pending_hold') IS NULL
-- @P1: Text("[1,2]")

-- supersessions: keys_with_dead_letters
SELECT TOP (100) t.key_hash FROM "app"."__afterword_deliveries" AS t WHERE t.state = 'dead' AND t.sink_id + 0 = 5

-- supersessions: keys_with_dead_letters
SELECT TOP (100) t.key_hash FROM "app"."__afterword_deliveries" AS t WHERE t.sink_id = 5 AND t.due_ms IS NOT NULL AND t.replayed_ms IS NOT NULL

-- supersessions: supersedable_by_key
SELECT t.event_id, t.key_hash, t.uncovered FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) g CROSS APPLY (SELECT t.* FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id < g.c1 AND t.state = 'dead' AND coalesce(t.uncovered, '') <> '[]') t
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"-3\",\"c1\":\"9\"}]")

-- supersessions: supersedable_by_key
SELECT t.event_id, t.key_hash, t.uncovered FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) g CROSS APPLY (SELECT t.* FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id < g.c1 AND t.state = 'waiting' AND t.replayed_ms IS NOT NULL AND coalesce(t.uncovered, '') <> '[]') t
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"-3\",\"c1\":\"9\"}]")

-- supersessions: supersede_all_dead_letters
UPDATE d SET uncovered = '[]' FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE (d.state = 'dead' AND coalesce(d.uncovered, '') <> '[]' OR d.state = 'waiting' AND d.replayed_ms IS NOT NULL AND coalesce(d.uncovered, '') <> '[]') AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P1 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id)
-- @P1: Text("__outbox")

-- supersessions: store_uncovered
UPDATE d SET uncovered = CAST(@P1 AS nvarchar(4000)) FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P2) j) AND d.sink_id + 0 = 5
-- @P1: Text("[]")
-- @P2: Text("[1,2]")

-- supersessions: later_events
SELECT event_id, uncovered, tracked, replays_whole FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND d.sink_id + 0 = 5
-- @P1: Text("[1,2]")

-- sinks: registered_sinks
SELECT sink_id, deployment, name, CASE WHEN state = 'active' THEN 1 ELSE 0 END, dead_blocks, reads_rows, slot, added_ms, first_id, paused_ms, paused_by, stopped FROM "app"."__afterword_sinks" AS t WHERE t.outbox = CAST(@P1 AS nvarchar(4000)) ORDER BY deployment, name
-- @P1: Text("__outbox")

-- sinks: sink_presence
SELECT sink_id, deployment, CASE WHEN t.state = 'active' AND NOT EXISTS (SELECT 1 FROM "app"."__afterword_leases" l WHERE l.sink_id = t.sink_id AND l.expires_ms > DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())) THEN 1 ELSE 0 END, (DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())) - unserved_ms FROM "app"."__afterword_sinks" AS t WHERE t.outbox = CAST(@P1 AS nvarchar(4000)) AND t.state = 'active'
-- @P1: Text("__outbox")

-- sinks: lock_sinks
SELECT sink_id, paused_ms FROM "app"."__afterword_sinks" t WITH (UPDLOCK, ROWLOCK) WHERE outbox = CAST(@P1 AS nvarchar(4000)) ORDER BY sink_id
-- @P1: Text("__outbox")
-- @P2: LockByWriting("UPDATE t SET \"dead_blocks\" = t.\"dead_blocks\" FROM \"app\".\"__afterword_sinks\" t WHERE outbox = CAST(@P1 AS nvarchar(4000)); ")

-- sinks: lock_active_sinks
SELECT sink_id, paused_ms FROM "app"."__afterword_sinks" t WITH (UPDLOCK, ROWLOCK) WHERE sink_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND state = 'active' ORDER BY sink_id
-- @P1: Text("[1,2]")
-- @P2: LockByWriting("UPDATE t SET \"dead_blocks\" = t.\"dead_blocks\" FROM \"app\".\"__afterword_sinks\" t WHERE sink_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND state = 'active'; ")

-- sinks: register_sink
INSERT INTO "app"."__afterword_sinks" (sink_id, outbox, deployment, name, state, dead_blocks, reads_rows) SELECT sink_id, outbox, deployment, name, state, dead_blocks, reads_rows FROM (SELECT 5, CAST(@P1 AS nvarchar(4000)), CAST(@P2 AS nvarchar(4000)), CAST(@P3 AS nvarchar(4000)), 'active', 1, 0) AS excluded (sink_id, outbox, deployment, name, state, dead_blocks, reads_rows) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_sinks" AS t WITH (FORCESEEK, UPDLOCK, HOLDLOCK) WHERE t.sink_id = excluded.sink_id); UPDATE t SET state = 'active', dead_blocks = 1, reads_rows = 0 FROM "app"."__afterword_sinks" AS t WITH (FORCESEEK), (SELECT 5, CAST(@P1 AS nvarchar(4000)), CAST(@P2 AS nvarchar(4000)), CAST(@P3 AS nvarchar(4000)), 'active', 1, 0) AS excluded (sink_id, outbox, deployment, name, state, dead_blocks, reads_rows) WHERE t.sink_id = excluded.sink_id
-- @P1: Text("__outbox")
-- @P2: Text("")
-- @P3: Text("hook")

-- sinks: mark_added
UPDATE "app"."__afterword_sinks" SET added_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()), first_id = NULL WHERE sink_id = 5

-- sinks: assign_slot
UPDATE "app"."__afterword_sinks" SET slot = 0, first_id = 1 WHERE sink_id = 5

-- sinks: announcements
SELECT subscription FROM "app"."__afterword_sinks" WHERE sink_id = 5

-- sinks: mark_unserved
UPDATE "app"."__afterword_sinks" SET unserved_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) WHERE sink_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND unserved_ms IS NULL
-- @P1: Text("[1,2]")

-- sinks: store_announcement
UPDATE "app"."__afterword_sinks" SET emitting = CAST(@P1 AS nvarchar(4000)), announced_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) WHERE outbox = CAST(@P2 AS nvarchar(4000)) AND deployment = CAST(@P3 AS nvarchar(4000))
-- @P1: Text("{}")
-- @P2: Text("__outbox")
-- @P3: Text("")

-- sinks: mark_retiring
UPDATE t SET state = 'retiring', paused_ms = NULL, paused_by = NULL, stopped = 0 FROM "app"."__afterword_sinks" AS t WHERE sink_id = 5 AND t.state = 'active' AND NOT EXISTS (SELECT 1 FROM "app"."__afterword_leases" l WHERE l.sink_id = t.sink_id AND l.expires_ms > DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()))

-- sinks: mark_retired
UPDATE "app"."__afterword_sinks" SET state = 'retired' WHERE state = 'retiring' AND sink_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- sinks: retiring_or_removable_sinks
SELECT sink_id FROM "app"."__afterword_sinks" AS t WHERE t.outbox = CAST(@P1 AS nvarchar(4000)) AND (t.state = 'retiring' OR CASE WHEN t.state = 'retired' AND (SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id AND d.state = 'dead') IS NULL THEN (SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id OR d.sink_id + 0 = -4450840375673487157 AND substring(d.finished, CAST(t.slot AS integer) + 1, 1) = '1') ELSE 1 END IS NULL)
-- @P1: Text("__outbox")

-- sinks: delete_removable_sinks
DELETE t FROM "app"."__afterword_sinks" AS t WHERE CASE WHEN t.state = 'retired' AND (SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id AND d.state = 'dead') IS NULL THEN (SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id OR d.sink_id + 0 = -4450840375673487157 AND substring(d.finished, CAST(t.slot AS integer) + 1, 1) = '1') ELSE 1 END IS NULL AND sink_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- leases: subscribers
SELECT l.lease_id, l.instance_id, l.shards, l.expires_ms - (DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())), (DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())) - s.announced_ms, s.sink_id, l.leaving, l.subscription, s.subscription, s.emitting, s.paused_ms FROM "app"."__afterword_sinks" s LEFT JOIN "app"."__afterword_leases" l ON l.sink_id = s.sink_id WHERE s.sink_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- leases: live_leases
SELECT sink_id, instance_id, shards, instance FROM "app"."__afterword_leases" WHERE expires_ms > DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) AND sink_id IN (SELECT sink_id FROM "app"."__afterword_sinks" AS t WHERE t.outbox = CAST(@P1 AS nvarchar(4000))) ORDER BY instance, instance_id
-- @P1: Text("__outbox")

-- leases: leased_shards
SELECT sink_id, lease_id, shards FROM "app"."__afterword_leases" WHERE sink_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- leases: lock_leases
SELECT sink_id, lease_id FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) k CROSS JOIN "app"."__afterword_leases" t WITH (FORCESEEK, REPEATABLEREAD, ROWLOCK) WHERE t.sink_id = k.c0 AND t.lease_id = k.c1 ORDER BY sink_id, lease_id
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"5\",\"c1\":\"4\"}]")
-- @P2: LockByWriting("UPDATE t SET \"leaving\" = t.\"leaving\" FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) k CROSS JOIN \"app\".\"__afterword_leases\" t WITH (FORCESEEK) WHERE t.sink_id = k.c0 AND t.lease_

-- leases: store_leases
UPDATE t SET shards = excluded.shards, leaving = excluded.leaving, expires_ms = excluded.expires_ms FROM "app"."__afterword_leases" AS t WITH (FORCESEEK), (SELECT c0, c1, c2, CASE WHEN c3 = 1 THEN 1 ELSE 0 END, c4, @P2, CAST(@P3 AS nvarchar(4000)), DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) + 10000 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, CAST(j.c4 AS nvarchar(4000)) AS c4, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000)) j) m) AS excluded (sink_id, lease_id, shards, leaving, subscription, instance_id, instance, expires_ms) WHERE t.sink_id = excluded.sink_id AND t.lease_id = excluded.lease_id; INSERT INTO "app"."__afterword_leases" (sink_id, lease_id, shards, leaving, subscription, instance_id, instance, expires_ms) SELECT sink_id, lease_id, shards, leaving, subscription, instance_id, instance, expires_ms FROM (SELECT c0, c1, c2, CASE WHEN c3 = 1 THEN 1 ELSE 0 END, c4, @P2, CAST(@P3 AS nvarchar(4000)), DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) + 10000 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, CAST(j.c4 AS nvarchar(4000)) AS c4, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000)) j) m) AS excluded (sink_id, lease_id, shards, leaving, subscription, instance_id, instance, expires_ms) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_leases" AS t WITH (FORCESEEK) WHERE t.sink_id = excluded.sink_id AND t.lease_id = excluded.lease_id)
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"5\",\"c1\":\"4\",\"c2\":\"1\",\"c3\":\"0\"}]")
-- @P2: Integer(7)
-- @P3: Text("host:1")

-- leases: lock_all_leases
SELECT sink_id, lease_id FROM "app"."__afterword_leases" t WITH (XLOCK, HOLDLOCK, ROWLOCK) WHERE sink_id IN (SELECT sink_id FROM "app"."__afterword_sinks" s WHERE s.outbox = CAST(@P1 AS nvarchar(4000))) ORDER BY sink_id, lease_id
-- @P1: Text("__outbox")
-- @P2: LockByWriting("UPDATE t SET \"leaving\" = t.\"leaving\" FROM \"app\".\"__afterword_leases\" t WHERE sink_id IN (SELECT sink_id FROM \"app\".\"__afterword_sinks\" s WHERE s.outbox = CAST(@P1 AS nvarchar(4000))); ")

-- leases: evict_leases
DELETE FROM "app"."__afterword_leases" WHERE sink_id = @P1 AND NOT (lease_id = @P2) AND (expires_ms <= DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) OR instance_id = @P3)
-- @P1: Integer(5)
-- @P2: Integer(4)
-- @P3: Integer(8)

-- leases: delete_leases
DELETE FROM "app"."__afterword_leases" WHERE sink_id = @P1 AND lease_id = @P2
-- @P1: Integer(5)
-- @P2: Integer(4)

-- leases: delete_leases_of_sink
DELETE FROM "app"."__afterword_leases" WHERE sink_id = 5

-- controls: pause_sink
UPDATE "app"."__afterword_sinks" SET paused_ms = coalesce(paused_ms, DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())), paused_by = CAST(@P1 AS nvarchar(4000)) WHERE sink_id = 5
-- @P1: Text("ann")

-- controls: pause_running_sink
UPDATE "app"."__afterword_sinks" SET paused_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()), paused_by = CAST(@P1 AS nvarchar(4000)) WHERE sink_id = 5 AND paused_ms IS NULL
-- @P1: Text("ann")

-- controls: resume_sink
UPDATE "app"."__afterword_sinks" SET paused_ms = NULL, paused_by = NULL, stopped = 0 WHERE sink_id = 5 AND paused_by = CAST(@P1 AS nvarchar(4000))
-- @P1: Text("ann")

-- controls: confirm_pause
UPDATE "app"."__afterword_sinks" SET stopped = 1 WHERE sink_id = 5 AND paused_ms = @P1
-- @P1: Integer(9)

-- controls: mark_retried
UPDATE "app"."__afterword_sinks" SET retried_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) WHERE sink_id = 5

-- controls: backing_off
SELECT TOP (4096) event_id FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE event_id > @P1 AND sink_id + 0 = 5 AND due_ms + 0 > @P2 AND due_ms + 0 < 9223372036854775807 AND failures > 0 ORDER BY event_id
-- @P1: Integer(1)
-- @P2: Integer(9)

-- controls: skip_backoff
UPDATE d SET backoff_ms = CASE WHEN backoff_ms > due_ms - @P1 THEN backoff_ms - (due_ms - @P1) ELSE 0 END, due_ms = 1 FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P2) j) AND sink_id + 0 = 5 AND due_ms + 0 > @P1 AND due_ms + 0 < 9223372036854775807
-- @P1: Integer(9)
-- @P2: Text("[1,2]")

-- controls: extend_reservation
UPDATE "app"."__afterword_sinks" SET reserved_us = CASE WHEN reserved_us - (DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())) * 1000 BETWEEN 0 AND @P2 THEN reserved_us ELSE (DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())) * 1000 END + @P1 WHERE sink_id = 5
-- @P1: Integer(10000000)
-- @P2: Integer(10000000)

-- controls: reserved_for
SELECT reserved_us - (DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())) * 1000 FROM "app"."__afterword_sinks" WHERE sink_id = 5

-- dispositions: insert_dispositions
INSERT INTO "app"."__afterword_dispositions" (capture, bucket, recorded_ms, nonce, discarded_by, entries) SELECT -4450840375673487157, c0, DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()), @P1, CAST(@P2 AS nvarchar(4000)), c1 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS nvarchar(4000)) AS c1, j.n FROM OPENJSON(@P3) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) m
-- @P1: Integer(3)
-- @P2: Text("ann")
-- @P3: Text("[{\"n\":\"1\",\"c0\":\"0\",\"c1\":\"[]\"}]")

-- dispositions: dispositions_in
SELECT bucket, recorded_ms, discarded_by, entries FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND discarded_by IS NOT NULL ORDER BY bucket, recorded_ms
-- @P1: Text("[1,2]")

-- dispositions: last_discarded_bucket
SELECT TOP (1) bucket FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket >= @P1 AND discarded_by IS NOT NULL ORDER BY capture DESC, bucket DESC
-- @P1: Integer(1)

-- dispositions: first_bucket
SELECT TOP (1) bucket FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket >= @P1 ORDER BY capture, bucket
-- @P1: Integer(1)

-- dispositions: empty_buckets
SELECT k.c0 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000)) j) k WHERE (SELECT TOP (1) 1 FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND p.bucket = k.c0) IS NOT NULL AND (SELECT TOP (1) 1 FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id BETWEEN k.c1 AND k.c2 ORDER BY t.id) IS NULL
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"1024\",\"c2\":\"2047\"},{\"n\":\"2\",\"c0\":\"2\",\"c1\":\"2048\",\"c2\":\"3071\"}]")

-- dispositions: delete_dispositions
DELETE FROM "app"."__afterword_dispositions" WHERE capture = -4450840375673487157 AND bucket IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND recorded_ms < (DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())) - 10000
-- @P1: Text("[1,2]")

-- admin: backlog
WITH held AS  (SELECT key_hash AS c0 FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms = 9223372036854775807) SELECT b.events, (SELECT t.created_at FROM "app"."__outbox" t WHERE t.id = b.oldest), b.oldest, (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = r.event_id AND (CAST(t."tenant" AS nvarchar(max)) COLLATE Latin1_General_BIN2 = CAST(@P1 AS nvarchar(4000)) AND CAST(CAST(CAST(t."tenant" AS nvarchar(max)) COLLATE Latin1_General_BIN2 AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(CAST(@P1 AS nvarchar(4000)) AS nvarchar(max)) + N'|' AS varbinary(max)))) IS NOT NULL), (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND state = 'dead' AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = r.event_id AND (CAST(t."tenant" AS nvarchar(max)) COLLATE Latin1_General_BIN2 = CAST(@P1 AS nvarchar(4000)) AND CAST(CAST(CAST(t."tenant" AS nvarchar(max)) COLLATE Latin1_General_BIN2 AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(CAST(@P1 AS nvarchar(4000)) AS nvarchar(max)) + N'|' AS varbinary(max)))) IS NOT NULL), (SELECT TOP (1) error FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = r.event_id AND (CAST(t."tenant" AS nvarchar(max)) COLLATE Latin1_General_BIN2 = CAST(@P1 AS nvarchar(4000)) AND CAST(CAST(CAST(t."tenant" AS nvarchar(max)) COLLATE Latin1_General_BIN2 AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(CAST(@P1 AS nvarchar(4000)) AS nvarchar(max)) + N'|' AS varbinary(max)))) IS NOT NULL ORDER BY failures DESC) FROM (SELECT count(*) AS events, min(t.id) AS oldest FROM "app"."__outbox" AS t WHERE dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' AND NOT (coalesce(t.state, '') = 'pending_hold') AND CASE WHEN (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5) IS NULL THEN CASE WHEN (SELECT 1 FROM "app"."__afterword_deliveries" f WHERE f.event_id = t.id AND f.sink_id = -4450840375673487157 AND substring(f.finished, CAST((SELECT slot FROM "app"."__afterword_sinks" WHERE sink_id = 5) AS integer) + 1, 1) = '1') IS NOT NULL THEN 0 ELSE 1 END ELSE (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state = 'waiting' AND d.key_hash NOT IN (SELECT c0 FROM held)) END = 1 AND (CAST(t."tenant" AS nvarchar(max)) COLLATE Latin1_General_BIN2 = CAST(@P1 AS nvarchar(4000)) AND CAST(CAST(CAST(t."tenant" AS nvarchar(max)) COLLATE Latin1_General_BIN2 AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(CAST(@P1 AS nvarchar(4000)) AS nvarchar(max)) + N'|' AS varbinary(max)))) b
-- @P1: Text("acme")

-- admin: blocked_by_dead
SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE r.sink_id + 0 = 5 AND r.state = 'waiting' AND (SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" AS b WHERE b.key_hash = r.key_hash AND b.sink_id = 5 AND b.state = 'dead' AND b.event_id + 0 < r.event_id ORDER BY b.key_hash, b.sink_id) IS NOT NULL

-- admin: held_totals
SELECT b.events, b.sets, (SELECT t.created_at FROM "app"."__outbox" t WHERE t.id = b.oldest) FROM (SELECT count(*) AS events, count(DISTINCT m.change_set_id) AS sets, min(CASE WHEN m.change_set_id IS NOT NULL THEN t.id END) AS oldest FROM "app"."__outbox" AS t LEFT JOIN "app"."__afterword_terms" m ON m.change_set_id = t.change_set_id AND m.approver_roles IS NOT NULL WHERE dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' AND coalesce(t.state, '') = 'pending_hold') b

-- admin: dead_groups
SELECT TOP (20) sink_id, coalesce(error, ''), count(*), max(event_id) FROM "app"."__afterword_deliveries" AS r WHERE r.state = 'dead' AND sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P1 AS nvarchar(4000))) AND event_id + 0 <= @P2 GROUP BY sink_id, coalesce(error, '') ORDER BY 3 DESC, 4 DESC
-- @P1: Text("__outbox")
-- @P2: Integer(9)

-- admin: unread_ids
SELECT TOP (@P2) t.id FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, j.n FROM OPENJSON(@P3) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) g CROSS APPLY (SELECT TOP (@P2) t.* FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id BETWEEN g.c0 AND g.c1 AND NOT (t.id = @P1) ORDER BY t.id) t ORDER BY t.id
-- @P1: Integer(2)
-- @P2: Integer(100)
-- @P3: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"9\"},{\"n\":\"2\",\"c0\":\"10\",\"c1\":\"9223372036854775807\"}]")

-- admin: next_ids
SELECT TOP (100) r.event_id FROM "app"."__afterword_deliveries" AS r WHERE r.key_hash = @P2 AND r.sink_id = 5 AND r.state = 'waiting' AND r.event_id > @P1 ORDER BY r.key_hash ASC, r.sink_id ASC, r.event_id ASC
-- @P1: Integer(1)
-- @P2: Integer(-3)

-- admin: filtered_rows
SELECT TOP (@P2) t."id", CAST(t."aggregate" AS nvarchar(max)), CAST(t."op" AS nvarchar(max)), CAST(t."payload" AS nvarchar(max)), CAST(t."tenant" AS nvarchar(max)), t."created_at", CAST(t."afterword_details" AS nvarchar(max)), CASE WHEN t.state = 'pending_hold' THEN 1 ELSE 0 END, t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "app"."__outbox" t WHERE t.id < @P1 AND t.dispatched_at IS NULL AND (t.dead = 1 OR (SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.state = 'dead') IS NOT NULL) ORDER BY t.id DESC
-- @P1: Integer(9)
-- @P2: Integer(100)

-- admin: event_progress
SELECT t.id, t.dispatched_at, t.attempts, CASE WHEN t.dead = 1 THEN 1 ELSE 0 END, CASE WHEN coalesce(t.state, '') = 'pending_hold' THEN 1 ELSE 0 END, CASE WHEN coalesce(t.state, '') = 'suppressed' THEN 1 ELSE 0 END, CASE WHEN (SELECT compensated_by FROM "app"."__afterword_claims" c WHERE c.event_id = t.id) IS NOT NULL THEN 1 ELSE 0 END, CASE WHEN t.dispatched_at IS NOT NULL THEN 1 ELSE 0 END FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) ORDER BY t.id
-- @P1: Text("[1,2]")

-- admin: full_delivery_rows
SELECT event_id, sink_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error, finished FROM "app"."__afterword_deliveries" d WHERE d.event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P2 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id)
-- @P1: Text("[1,2]")
-- @P2: Text("__outbox")

-- admin: mark_replayed
UPDATE d SET replayed_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()), replays_whole = 1 FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND sink_id = 5
-- @P1: Text("[1,2]")

-- admin: orphans
SELECT event_id, key_hash FROM "app"."__afterword_deliveries" AS d WHERE d.state = 'dead' AND d.sink_id + 0 = 5 AND coalesce(d.error, '') = CAST(@P1 AS nvarchar(4000)) AND (SELECT 1 FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id = d.event_id) IS NULL
-- @P1: Text("gone")

-- admin: delete_deliveries
DELETE d FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND d.sink_id + 0 = 5
-- @P1: Text("[1,2]")

-- admin: accepted_orphans
SELECT TOP (9) d.event_id FROM "app"."__afterword_deliveries" d WHERE d.state = 'accepted' AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P1 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id) AND (SELECT 1 FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id = d.event_id) IS NULL
-- @P1: Text("__outbox")

-- admin: delete_accepted_orphans
DELETE d FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND d.state = 'accepted' AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P2 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id) AND (SELECT 1 FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id = d.event_id) IS NULL
-- @P1: Text("[1,2]")
-- @P2: Text("__outbox")

-- admin: reopen_events
UPDATE t SET dispatched_at = NULL, dead = 0 FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- epochs: identify
SELECT <server>, <epochs>, <table>, <last_id>, DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())

-- epochs: observe
SELECT <server>, <epochs>, <table>, <started_at>, <last_id>, DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()), e.epoch, e.server, e.origin, e.table_id, e.id_column, e.recorded_id, e.recorded_ms, e.fingerprint, e.error, (SELECT TOP (1) 1 FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id = e.recorded_id AND dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed'), <row_security_fix> FROM "app"."__afterword_epochs" e WHERE name = N'__outbox' AND e.epoch = (SELECT max(epoch) FROM "app"."__afterword_epochs" WHERE name = N'__outbox')

-- epochs: list_epochs
SELECT epoch, began_ms, after_id, max_id, lost_id, diverged, error FROM "app"."__afterword_epochs" WHERE name = N'__outbox' ORDER BY epoch

-- epochs: lock_epochs
SELECT 1 FROM "app"."__afterword_epochs" t WITH (UPDLOCK, ROWLOCK) WHERE name = N'__outbox' ORDER BY epoch
-- @P1: LockByWriting("UPDATE t SET \"diverged\" = t.\"diverged\" FROM \"app\".\"__afterword_epochs\" t WHERE name = N'__outbox'; ")

-- epochs: highest_id_below
SELECT TOP (1) t."id" FROM "app"."__outbox" t WHERE t."id" < @P1 ORDER BY t."id" DESC
-- @P1: Integer(9)

-- epochs: insert_epoch
INSERT INTO "app"."__afterword_epochs" (name, server, origin, table_id, id_column, epoch, began_ms, after_id, max_id, recorded_id, recorded_ms, lost_id, fingerprint, diverged) SELECT name, server, origin, table_id, id_column, epoch, began_ms, after_id, max_id, recorded_id, recorded_ms, lost_id, fingerprint, diverged FROM (SELECT CAST(@P1 AS nvarchar(4000)), CAST(@P2 AS nvarchar(4000)), CAST(@P3 AS nvarchar(4000)), CAST(@P4 AS nvarchar(4000)), CAST(@P5 AS nvarchar(4000)), @P6, @P7, @P8, @P9, @P10, @P11, NULL, NULL, 0) AS excluded (name, server, origin, table_id, id_column, epoch, began_ms, after_id, max_id, recorded_id, recorded_ms, lost_id, fingerprint, diverged) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_epochs" AS t WITH (FORCESEEK, UPDLOCK, HOLDLOCK) WHERE t.name = excluded.name COLLATE Latin1_General_BIN2 AND t.epoch = excluded.epoch)
-- @P1: Text("__outbox")
-- @P2: Text("")
-- @P3: Text("")
-- @P4: Text("")
-- @P5: Text("id")
-- @P6: Integer(0)
-- @P7: Integer(0)
-- @P8: Integer(0)
-- @P9: Integer(0)
-- @P10: Integer(0)
-- @P11: Integer(0)

-- epochs: update_epoch
UPDATE "app"."__afterword_epochs" SET server = CAST(@P1 AS nvarchar(4000)), recorded_ms = @P2 WHERE name = N'__outbox' AND epoch = @P3
-- @P1: Text("")
-- @P2: Integer(0)
-- @P3: Integer(1)

-- epochs: raise_recorded_id
UPDATE "app"."__afterword_epochs" SET recorded_id = @P2, recorded_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()), fingerprint = CAST(@P3 AS nvarchar(4000)) WHERE name = N'__outbox' AND epoch = @P1 AND recorded_id < @P2
-- @P1: Integer(1)
-- @P2: Integer(9)
-- @P3: Text("f")

-- epochs: first_id_above_generator
SELECT TOP (1) t."id" FROM "app"."__outbox" t WHERE t."id" > <last_id> AND t."id" <= @P1 ORDER BY t."id"
-- @P1: Integer(9)

-- epochs: first_new_id
SELECT TOP (1) t.id FROM "app"."__outbox" AS t WHERE dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' AND t.id > @P1 AND (t."created_at" IS NULL OR NOT (t."created_at" < CAST(@P2 AS datetime2))) ORDER BY t.id
-- @P1: Integer(4)
-- @P2: Text("1970-01-01T00:00:00.0000000")

-- epochs: highest_old_id
SELECT TOP (1) t."id" FROM "app"."__outbox" t WHERE t.id < @P1 AND NOT (dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' AND t.id > @P2 AND (t."created_at" IS NULL OR NOT (t."created_at" < CAST(@P3 AS datetime2)))) ORDER BY t."id" DESC
-- @P1: Integer(9)
-- @P2: Integer(4)
-- @P3: Text("1970-01-01T00:00:00.0000000")

-- epochs: first_restarted_id
SELECT TOP (1) t.id FROM "app"."__outbox" AS t WHERE dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' AND t.id <= @P1 AND NOT (t."created_at" < CAST(@P2 AS datetime2)) AND t."created_at" < CAST(@P3 AS datetime2) ORDER BY t.id
-- @P1: Integer(4)
-- @P2: Text("1970-01-01T00:00:00.0000000")
-- @P3: Text("1970-01-01T00:00:00.0010000")

-- epochs: count_rows_to_move
SELECT count(*) FROM "app"."__outbox" AS t WHERE dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' AND (t.id > @P1 OR t."id" <= @P2)
-- @P1: Integer(9)
-- @P2: Integer(4)

-- epochs: lock_rows_to_move
SELECT TOP (4096) t.id FROM "app"."__outbox" AS t WITH (FORCESEEK, XLOCK, HOLDLOCK, ROWLOCK) WHERE t.id > @P1 AND t.id < @P2 AND dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' AND (t.id > @P3 OR t."id" <= @P4) ORDER BY t.id
-- @P1: Integer(1)
-- @P2: Integer(9)
-- @P3: Integer(9)
-- @P4: Integer(4)

-- epochs: move_rows
UPDATE t SET id = m.c1 FROM "app"."__outbox" AS t WITH (FORCESEEK), (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) m WHERE t.id = m.c0
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"9\"}]")

-- epochs: move_rows
UPDATE t SET compensated_by = m.c1 FROM "app"."__afterword_claims" AS t, (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) m WHERE t.compensated_by = m.c0
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"9\"}]")

-- epochs: fingerprint_cells
SELECT t."created_at" FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id = @P1
-- @P1: Integer(9)

-- epochs: is_first_row_pending
SELECT TOP (1) CASE WHEN dispatched_at IS NULL AND dead = 0 AND coalesce(t.state, '') <> 'suppressed' THEN 1 ELSE 0 END FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id IS NOT NULL ORDER BY t.id

-- epochs: any_delivery
SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P1 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id)
-- @P1: Text("__outbox")

-- epochs: delete_stale_deliveries
DELETE d FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P1 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id) AND (d.event_id <= @P2 OR (SELECT 1 FROM "app"."__outbox" AS t WITH (FORCESEEK) WHERE t.id = d.event_id) IS NULL)
-- @P1: Text("__outbox")
-- @P2: Integer(9)

-- relay: unread_from
SELECT TOP (@P2) t."afterword_order", NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, t."id", CAST(t."aggregate" AS nvarchar(max)), CAST(t."aggregate" AS nvarchar(max)), CAST(t."op" AS nvarchar(max)) FROM "app"."events" AS t WHERE t."afterword_order" >= @P1 AND t."published_at" IS NULL AND (SELECT coalesce(sum(CASE WHEN d.sink_id = -7842489710974885609 THEN 2 ELSE 1 END), 0) FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id = t."afterword_order" AND (d.sink_id + 0 IN (5, 6) OR d.sink_id + 0 = -7842489710974885609 AND d.finished LIKE '1_1%')) < 2 ORDER BY t."afterword_order"
-- @P1: Integer(1)
-- @P2: Integer(100)

-- relay: mark_dispatched
UPDATE t SET "published_at" = SYSUTCDATETIME() FROM "app"."events" AS t WHERE t."afterword_order" IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND t."published_at" IS NULL
-- @P1: Text("[1,2]")

-- relay: any_still_pending
SELECT TOP (1) 1 FROM "app"."events" AS t WHERE t."afterword_order" IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND t."published_at" IS NULL
-- @P1: Text("[1,2]")

-- relay: reopen_events
UPDATE t SET "published_at" = NULL FROM "app"."events" AS t WHERE t."afterword_order" IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- relay: arrivals
SELECT arrivals FROM "app"."__afterword_relays" AS r WHERE r.name = N'app.events'

-- relay: set_arrivals
UPDATE r SET arrivals = CAST(@P1 AS nvarchar(4000)) FROM "app"."__afterword_relays" AS r WHERE r.name = N'app.events'
-- @P1: Text("[]")

-- relay: unnumbered_keys
SELECT TOP (8192) t."id" FROM "app"."events" AS t WHERE "afterword_order" IS NULL AND "published_at" IS NULL ORDER BY t."id", afterword_arrival

-- relay: last_number
SELECT numbered FROM "app"."__afterword_relays" AS r WHERE r.name = N'app.events'

-- relay: lock_last_number
UPDATE r SET numbered = r.numbered FROM "app"."__afterword_relays" AS r WHERE r.name = N'app.events' AND r.numbered = @P1
-- @P1: Integer(9)

-- relay: assign_numbers
UPDATE t SET "afterword_order" = (SELECT numbered FROM "app"."__afterword_relays" AS r WHERE r.name = N'app.events') + m.n FROM "app"."events" AS t WITH (FORCESEEK), (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000)) j) m WHERE t."id" = m.c0
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\"}]")

-- relay: advance_last_number
UPDATE r SET numbered = coalesce((SELECT max("afterword_order") FROM "app"."events" WHERE "afterword_order" > r.numbered), r.numbered) FROM "app"."__afterword_relays" AS r WHERE r.name = N'app.events'

-- relay: relay_markers
SELECT name, marker FROM "app"."__afterword_relays"

-- relay with random ids: unnumbered_keys_by_creation
SELECT TOP (8192) w.c0 FROM (SELECT u.*, max(CASE WHEN arrival > 0 THEN 0 ELSE 1 END) OVER (PARTITION BY key_hash, is_new) AS needs_time FROM (SELECT t."id" AS c0, 0 AS arrival, CASE WHEN 0 = 0 THEN 0 ELSE 1 END AS is_new, t."created_at" AS created, CAST(t."aggregate" AS nvarchar(max)) COLLATE Latin1_General_BIN2 AS key_hash FROM "app"."events" AS t WHERE 1 = 1 AND 1 = 1) u) w ORDER BY is_new, CASE WHEN needs_time = 0 THEN arrival END, created, arrival

-- relay with random ids: failing_row
SELECT TOP (1) CAST(w.c0 AS nvarchar(max)) FROM (SELECT c0, arrival, created, CASE WHEN arrival > 0 THEN 0 ELSE 1 END AS lacks_arrival, max(CASE WHEN arrival > 0 THEN 0 ELSE 1 END) OVER (PARTITION BY key_hash, is_new) AS needs_time, count(*) OVER (PARTITION BY key_hash, is_new) AS row_count, count(*) OVER (PARTITION BY key_hash, is_new, created) AS ties, max(arrival) OVER (PARTITION BY key_hash, is_new ORDER BY created, arrival ROWS UNBOUNDED PRECEDING) AS highest_arrival FROM (SELECT t."aggregate" AS c0, 0 AS arrival, CASE WHEN 0 = 0 THEN 0 ELSE 1 END AS is_new, t."created_at" AS created, CAST(t."aggregate" AS nvarchar(max)) COLLATE Latin1_General_BIN2 AS key_hash FROM "app"."events" AS t WHERE 1 = 1 AND 1 = 1) u) w WHERE lacks_arrival = 1 AND ties > 1 OR needs_time = 1 AND (created IS NULL AND row_count > 1 OR arrival < highest_arrival)

-- leadership: insert_slot_if_missing
INSERT INTO "app"."__afterword_logs" (slot, deployment, lease_id, instance_id, instance, expires_ms) SELECT slot, deployment, lease_id, instance_id, instance, expires_ms FROM (SELECT N'afterword', N'', 0, 0, '', 0) AS excluded (slot, deployment, lease_id, instance_id, instance, expires_ms) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_logs" AS t WITH (FORCESEEK, UPDLOCK, HOLDLOCK) WHERE t.slot = excluded.slot COLLATE Latin1_General_BIN2)

-- leadership: leader
SELECT instance_id, CASE WHEN expires_ms > DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) THEN 1 ELSE 0 END, deployment, instance, bookmark, trouble, requests FROM "app"."__afterword_logs" WHERE slot = N'afterword'

-- leadership: check_leadership
SELECT 1 FROM "app"."__afterword_logs" WHERE slot = N'afterword' AND lease_id = @P1
-- @P1: Integer(4)

-- leadership: renew_leadership
UPDATE "app"."__afterword_logs" SET expires_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) + 10000 WHERE slot = N'afterword' AND lease_id = @P1
-- @P1: Integer(4)

-- leadership: acquire_leadership
UPDATE "app"."__afterword_logs" SET deployment = N'', lease_id = @P1, instance_id = @P2, instance = CAST(@P3 AS nvarchar(4000)), expires_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) + 10000 WHERE slot = N'afterword' AND (1 = 0 OR deployment = N'' AND (expires_ms <= DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) OR instance_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P4) j)))
-- @P1: Integer(4)
-- @P2: Integer(7)
-- @P3: Text("host:1")
-- @P4: Text("[8,7]")

-- leadership: resign_leadership
UPDATE "app"."__afterword_logs" SET lease_id = 0, expires_ms = 0 WHERE slot = N'afterword' AND lease_id = @P1
-- @P1: Integer(4)

-- leadership: end_expired_leadership
UPDATE "app"."__afterword_logs" SET lease_id = 0 WHERE slot = N'afterword' AND expires_ms <= DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())

-- checkpoints: store_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = coalesce(CAST(@P1 AS nvarchar(4000)), bookmark), partitions = coalesce(CAST(NULL AS nvarchar(4000)), partitions), trouble = CAST(NULL AS nvarchar(4000)), cursors = CAST(@P2 AS nvarchar(4000)), buffered = CAST(@P3 AS nvarchar(4000)), expires_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) + 10000 WHERE slot = N'afterword' AND lease_id = @P4
-- @P1: Text("{}")
-- @P2: Text("{}")
-- @P3: Text("{}")
-- @P4: Integer(4)

-- checkpoints: buffered_events
SELECT buffered FROM "app"."__afterword_logs" WHERE slot = N'afterword' AND expires_ms > DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())

-- checkpoints: store_first_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = CAST(@P1 AS nvarchar(4000)), deployment = CAST(@P2 AS nvarchar(4000)) WHERE slot = N'afterword' AND bookmark IS NULL
-- @P1: Text("{}")
-- @P2: Text("")

-- checkpoints: slot_column
SELECT cursors FROM "app"."__afterword_logs" WHERE slot = N'afterword'

-- checkpoints: amend_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = CAST(@P1 AS nvarchar(4000)) WHERE slot = N'afterword' AND lease_id = 0 AND bookmark = CAST(@P2 AS nvarchar(4000))
-- @P1: Text("new")
-- @P2: Text("old")

-- checkpoints: replace_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = CAST(NULL AS nvarchar(4000)), partitions = NULL, trouble = NULL, requests = NULL WHERE slot = N'afterword'

-- checkpoints: lock_snapshot_requests
SELECT requests FROM "app"."__afterword_logs" t WITH (UPDLOCK, ROWLOCK) WHERE slot = N'afterword' AND bookmark IS NOT NULL
-- @P1: LockByWriting("UPDATE t SET \"expires_ms\" = t.\"expires_ms\" FROM \"app\".\"__afterword_logs\" t WHERE slot = N'afterword' AND bookmark IS NOT NULL; ")

-- checkpoints: store_snapshot_requests
UPDATE "app"."__afterword_logs" SET requests = CAST(@P1 AS nvarchar(4000)) WHERE slot = N'afterword'
-- @P1: Text("{}")

-- journal: insert_block_part
INSERT INTO "app"."__afterword_journal" (capture, last_id, part, first_id, created_at, kept_ms, events) SELECT capture, last_id, part, first_id, created_at, kept_ms, events FROM (SELECT c0, c1, c2, c3, c4, c5, c6 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, CAST(j.c4 AS datetime2) AS c4, CAST(j.c5 AS bigint) AS c5, CAST(j.c6 AS nvarchar(4000)) AS c6, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000), c5 nvarchar(4000), c6 nvarchar(4000)) j) m) AS excluded (capture, last_id, part, first_id, created_at, kept_ms, events) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_journal" AS t WITH (FORCESEEK) WHERE t.capture = excluded.capture AND t.last_id = excluded.last_id AND t.part = excluded.part)
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"3\",\"c1\":\"9\",\"c2\":\"0\",\"c3\":\"1\",\"c6\":\"AA\"}]")

-- journal: block_parts
SELECT first_id, last_id, events FROM "app"."__afterword_journal" t WHERE capture = 3 AND last_id = (SELECT TOP (1) last_id FROM "app"."__afterword_journal" b WHERE capture = 3 AND last_id >= @P1 AND kept_ms IS NOT NULL ORDER BY capture, last_id, part) ORDER BY part
-- @P1: Integer(1)

-- journal: block_time
SELECT TOP (1) b.created_at FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= @P1 ORDER BY capture, last_id, part
-- @P1: Integer(1)

-- journal: listed_blocks
SELECT TOP (100) first_id, last_id, kept_ms FROM "app"."__afterword_journal" t WHERE capture = -3265937679168596351 AND last_id <= coalesce((SELECT TOP (1) last_id FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= @P1 ORDER BY capture, last_id, part), @P2) AND first_id < @P2 AND part = 0 AND (kept_ms >= @P3 OR last_id + 0 >= @P4) ORDER BY capture DESC, last_id DESC
-- @P1: Integer(9)
-- @P2: Integer(9)
-- @P3: Integer(1)
-- @P4: Integer(5)

-- journal: empty_buckets
SELECT k.c0 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000)) j) k WHERE (SELECT TOP (1) 1 FROM "app"."__afterword_dispositions" p WHERE p.capture = -3265937679168596351 AND p.bucket = k.c0) IS NOT NULL AND (SELECT TOP (1) 1 FROM "app"."__afterword_spool" AS t WITH (FORCESEEK) WHERE t.id BETWEEN k.c1 AND k.c2 ORDER BY t.id) IS NULL AND coalesce((SELECT TOP (1) b.first_id FROM "app"."__afterword_journal" b WHERE b.capture = -3265937679168596351 AND b.last_id >= k.c1 ORDER BY b.capture, b.last_id), 9223372036854775807) > k.c2
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"1024\",\"c2\":\"2047\"},{\"n\":\"2\",\"c0\":\"2\",\"c1\":\"2048\",\"c2\":\"3071\"}]")

-- journal: event_schemas
SELECT id, definition FROM "app"."__afterword_event_schemas" WHERE id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- journal: max_journal_id
SELECT TOP (1) last_id FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 ORDER BY capture DESC, last_id DESC

-- journal: prunable_blocks
SELECT TOP (100) last_id, kept_ms FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= @P1 AND last_id < @P2 AND kept_ms IS NULL AND (first_id < last_id OR (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = b.last_id) IS NULL) ORDER BY capture, last_id
-- @P1: Integer(1)
-- @P2: Integer(9)

-- journal: delete_blocks
DELETE FROM "app"."__afterword_journal" WHERE capture = -3265937679168596351 AND last_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- journal: insert_event_schema
INSERT INTO "app"."__afterword_event_schemas" (id, definition) SELECT id, definition FROM (SELECT c0, c1 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS nvarchar(4000)) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) m) AS excluded (id, definition) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_event_schemas" AS t WITH (FORCESEEK) WHERE t.id = excluded.id)
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"{}\"}]")

-- retry store: insert_parked_events
INSERT INTO "app"."__afterword_spool" (id, lsn, place, name, aggregate, op, created_at, event) SELECT id, lsn, place, name, aggregate, op, created_at, event FROM (SELECT c0, c1, c2, c3, c4, c5, c6, c7 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS nvarchar(4000)) AS c3, CAST(j.c4 AS nvarchar(4000)) AS c4, CAST(j.c5 AS nvarchar(4000)) AS c5, CAST(j.c6 AS datetime2) AS c6, CAST(j.c7 AS nvarchar(4000)) AS c7, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000), c5 nvarchar(4000), c6 nvarchar(4000), c7 nvarchar(4000)) j) m) AS excluded (id, lsn, place, name, aggregate, op, created_at, event) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_spool" AS t WITH (FORCESEEK) WHERE t.id = excluded.id)
-- @P1: Text("[]")

-- retry store: pending_rows
SELECT t.id, t.aggregate, t.op, t.event, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM "app"."__afterword_spool" AS t WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND 1 = 1 ORDER BY t.id
-- @P1: Text("[1,2]")

-- retry store: forget_log_positions
UPDATE "app"."__afterword_spool" SET lsn = 0 WHERE lsn > 0

-- retry store: parked_since
SELECT TOP (100000) (SELECT key_hash FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state <> 'accepted' AND d.replayed_ms IS NULL), lsn, place FROM "app"."__afterword_spool" t WHERE lsn > 0 AND lsn >= @P1 ORDER BY lsn DESC, place DESC
-- @P1: Integer(9)

-- retry store: parked_from_id
SELECT key_hash, event_id FROM "app"."__afterword_deliveries" d WHERE event_id BETWEEN @P1 AND @P2 AND sink_id + 0 = 5 AND d.state <> 'accepted' AND d.replayed_ms IS NULL
-- @P1: Integer(9)
-- @P2: Integer(100009)

-- retry store: any_blocking_event_before
SELECT TOP (1) 1 FROM "app"."__afterword_spool" t WHERE aggregate = CAST(@P1 AS nvarchar(4000)) AND id < @P2 AND (SELECT w.state FROM "app"."__afterword_deliveries" w WHERE w.event_id = t.id AND w.sink_id = 5) IN ('waiting', 'dead') ORDER BY aggregate, id
-- @P1: Text("orders")
-- @P2: Integer(9)

-- retry store: make_due
UPDATE u SET due_ms = 0 FROM "app"."__afterword_deliveries" AS u WITH (FORCESEEK) WHERE event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND sink_id + 0 = 5
-- @P1: Text("[1,2]")

-- retry store: first_dead_op
SELECT TOP (1) e.op FROM "app"."__afterword_spool" e WHERE e.aggregate = CAST(@P3 AS nvarchar(4000)) AND e.id >= @P1 AND e.id < @P2 AND (SELECT x.state FROM "app"."__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead' ORDER BY e.aggregate, e.id
-- @P1: Integer(1)
-- @P2: Integer(9)
-- @P3: Text("orders")

-- retry store: unblocked_events
WITH barriers AS  (SELECT aggregate, id FROM "app"."__afterword_spool" b WHERE op IN ('truncate', 'purge', 'resync-begin', 'resync-end') AND (SELECT w.state FROM "app"."__afterword_deliveries" w WHERE w.event_id = b.id AND w.sink_id = 5) IN ('waiting', 'dead') AND NOT (op = 'resync-end' AND EXISTS (SELECT 1 FROM "app"."__afterword_spool" e WHERE e.aggregate = b.aggregate AND e.id >= b.place AND e.id < b.id AND (SELECT x.state FROM "app"."__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead'))) SELECT TOP (100) event_id FROM "app"."__afterword_deliveries" d WHERE sink_id = 5 AND due_ms = 9223372036854775807 AND NOT EXISTS (SELECT 1 FROM barriers g WHERE g.id < d.event_id AND g.aggregate = (SELECT aggregate FROM "app"."__afterword_spool" WHERE id = d.event_id))

-- retry store: supersedable_by_table
SELECT e.id FROM "app"."__afterword_spool" e WHERE e.aggregate = CAST(@P1 AS nvarchar(4000)) AND e.id < @P2 AND (SELECT 1 FROM "app"."__afterword_deliveries" AS t WITH (FORCESEEK) WHERE t.event_id = e.id AND t.sink_id = 5 AND (t.state = 'dead' AND coalesce(t.uncovered, '') <> '[]' OR t.state = 'waiting' AND t.replayed_ms IS NOT NULL AND coalesce(t.uncovered, '') <> '[]')) IS NOT NULL
-- @P1: Text("orders")
-- @P2: Integer(9)

-- retry store: delete_obsolete_deliveries
DELETE d FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P2 AS nvarchar(4000)) UNION ALL SELECT -3265937679168596351 AS sink_id) AND (d.state <> 'waiting' OR d.sink_id NOT IN (5)) AND d.state <> 'dead'
-- @P1: Text("[1,2]")
-- @P2: Text("log:afterword")

-- retry store: delete_unparked
DELETE t FROM "app"."__afterword_spool" AS t WITH (FORCESEEK) WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND (SELECT TOP (1) 1 FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE d.event_id = t.id AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P2 AS nvarchar(4000)) UNION ALL SELECT -3265937679168596351 AS sink_id)) IS NULL
-- @P1: Text("[1,2]")
-- @P2: Text("log:afterword")

-- retry store: barriers
SELECT aggregate, id FROM "app"."__afterword_spool" b WHERE op IN ('truncate', 'purge', 'resync-begin', 'resync-end') AND (SELECT w.state FROM "app"."__afterword_deliveries" w WHERE w.event_id = b.id AND w.sink_id = 5) IN ('waiting', 'dead') AND NOT (op = 'resync-end' AND EXISTS (SELECT 1 FROM "app"."__afterword_spool" e WHERE e.aggregate = b.aggregate AND e.id >= b.place AND e.id < b.id AND (SELECT x.state FROM "app"."__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead')) ORDER BY id

-- retry store: backlog
WITH held AS  (SELECT key_hash AS c0 FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms = 9223372036854775807) SELECT b.events, (SELECT t.created_at FROM "app"."__afterword_spool" t WHERE t.id = b.oldest), b.oldest, (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = r.event_id AND EXISTS (SELECT 1 FROM OPENJSON(t.event) j WHERE j."key" = @P1 AND (CAST(CAST(j.value AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(@P2 AS nvarchar(max)) + N'|' AS varbinary(max))))) IS NOT NULL), (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND state = 'dead' AND (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = r.event_id AND EXISTS (SELECT 1 FROM OPENJSON(t.event) j WHERE j."key" = @P1 AND (CAST(CAST(j.value AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(@P2 AS nvarchar(max)) + N'|' AS varbinary(max))))) IS NOT NULL), (SELECT TOP (1) error FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = r.event_id AND EXISTS (SELECT 1 FROM OPENJSON(t.event) j WHERE j."key" = @P1 AND (CAST(CAST(j.value AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(@P2 AS nvarchar(max)) + N'|' AS varbinary(max))))) IS NOT NULL ORDER BY failures DESC) FROM (SELECT count(*) AS events, min(t.id) AS oldest FROM "app"."__afterword_spool" AS t WHERE 1 = 1 AND NOT (1 = 0) AND (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state = 'waiting') IS NOT NULL AND EXISTS (SELECT 1 FROM OPENJSON(t.event) j WHERE j."key" = @P1 AND (CAST(CAST(j.value AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(@P2 AS nvarchar(max)) + N'|' AS varbinary(max))))) b
-- @P1: Text("tenant")
-- @P2: Text("acme")

-- cascade indexes: insert_index_entries
INSERT INTO "app"."__afterword_cascades" (capture, index_id, row_id, parent, cells) SELECT capture, index_id, row_id, parent, cells FROM (SELECT c0, c1, c2, c3, c4 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS nvarchar(4000)) AS c2, CAST(j.c3 AS bigint) AS c3, CAST(j.c4 AS nvarchar(4000)) AS c4, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000)) j) m) AS excluded (capture, index_id, row_id, parent, cells) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_cascades" AS t WITH (FORCESEEK) WHERE t.capture = excluded.capture AND t.index_id = excluded.index_id AND t.row_id = excluded.row_id COLLATE Latin1_General_BIN2 AND t.parent = excluded.parent)
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"-3265937679168596351\",\"c1\":\"1\",\"c2\":\"a\",\"c3\":\"3\",\"c4\":\"[]\"}]")

-- cascade indexes: delete_index_entries
DELETE FROM "app"."__afterword_cascades" WHERE capture = -3265937679168596351 AND index_id = @P1 AND row_id IN (CAST(@P2 AS nvarchar(4000)))
-- @P1: Integer(1)
-- @P2: Text("a")

-- cascade indexes: indexed_children
SELECT TOP (100) t.row_id, coalesce(t.cells, (SELECT e.cells FROM "app"."__afterword_cascades" e WHERE e.capture = t.capture AND e.index_id = t.index_id AND e.row_id = t.row_id AND e.cells IS NOT NULL)) FROM "app"."__afterword_cascades" AS t WHERE capture = -3265937679168596351 AND index_id = @P1 AND parent = @P2 ORDER BY t.row_id
-- @P1: Integer(1)
-- @P2: Integer(3)

-- cascade indexes: first_index_entries
SELECT TOP (100) index_id, row_id FROM "app"."__afterword_cascades" t WHERE capture = -3265937679168596351 AND index_id BETWEEN @P1 AND @P2 ORDER BY capture, index_id, row_id
-- @P1: Integer(1)
-- @P2: Integer(2)

-- cascade indexes: delete_index_entries_through
DELETE FROM "app"."__afterword_cascades" WHERE capture = -3265937679168596351 AND index_id = @P1 AND row_id <= CAST(@P2 AS nvarchar(4000))
-- @P1: Integer(1)
-- @P2: Text("a")

-- rewrites: lock_block
SELECT kept_ms FROM "app"."__afterword_journal" t WITH (UPDLOCK, ROWLOCK) WHERE capture = 3 AND last_id = @P1 AND part = 0
-- @P1: Integer(9)
-- @P2: LockByWriting("UPDATE t SET \"first_id\" = t.\"first_id\" FROM \"app\".\"__afterword_journal\" t WHERE capture = 3 AND last_id = @P1 AND part = 0; ")

-- rewrites: update_first_part
UPDATE "app"."__afterword_journal" SET events = CAST(@P1 AS nvarchar(4000)) WHERE capture = 3 AND last_id = @P2 AND part = 0
-- @P1: Text("AA")
-- @P2: Integer(9)

-- rewrites: delete_later_parts
DELETE FROM "app"."__afterword_journal" WHERE capture = 3 AND last_id = @P1 AND part > 0
-- @P1: Integer(9)

-- rewrites: parked_events_after
SELECT TOP (100) id, event FROM "app"."__afterword_spool" t WHERE aggregate = CAST(@P1 AS nvarchar(4000)) AND id > @P2 ORDER BY aggregate, id
-- @P1: Text("orders")
-- @P2: Integer(9)

-- rewrites: lock_parked_events
SELECT id, event FROM "app"."__afterword_spool" AS t WITH (FORCESEEK, UPDLOCK, ROWLOCK) WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) ORDER BY t.id
-- @P1: Text("[1,2]")

-- rewrites: update_parked_event
UPDATE "app"."__afterword_spool" SET event = CAST(@P1 AS nvarchar(4000)) WHERE id = @P2
-- @P1: Text("{}")
-- @P2: Integer(1)

-- rewrites: index_entries_after
SELECT TOP (100) row_id, cells FROM "app"."__afterword_cascades" t WHERE capture = -3265937679168596351 AND index_id = @P1 AND row_id > CAST(@P2 AS nvarchar(4000)) AND cells IS NOT NULL ORDER BY capture, index_id, row_id
-- @P1: Integer(1)
-- @P2: Text("a")

-- rewrites: update_index_entry
UPDATE "app"."__afterword_cascades" SET cells = CAST(@P1 AS nvarchar(4000)) WHERE capture = -3265937679168596351 AND index_id = @P2 AND row_id = CAST(@P3 AS nvarchar(4000)) AND cells = CAST(@P4 AS nvarchar(4000))
-- @P1: Text("new")
-- @P2: Integer(1)
-- @P3: Text("a")
-- @P4: Text("old")

-- log sets: store_sets
UPDATE t SET last_event = excluded.last_event, row_count = excluded.row_count, expires_us = excluded.expires_us, release_us = excluded.release_us, state = excluded.state, tags = excluded.tags, roles = excluded.roles, details = excluded.details FROM "app"."__afterword_log_sets" AS t WITH (FORCESEEK), (SELECT c0, c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13, c14, c15, c16, c17 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, CAST(j.c4 AS bigint) AS c4, CAST(j.c5 AS bigint) AS c5, CAST(j.c6 AS bigint) AS c6, CAST(j.c7 AS bigint) AS c7, CAST(j.c8 AS bigint) AS c8, CAST(j.c9 AS bigint) AS c9, CAST(j.c10 AS bigint) AS c10, CAST(j.c11 AS nvarchar(4000)) AS c11, CAST(j.c12 AS nvarchar(4000)) AS c12, CAST(j.c13 AS nvarchar(4000)) AS c13, CAST(j.c14 AS nvarchar(4000)) AS c14, CAST(j.c15 AS nvarchar(4000)) AS c15, CAST(j.c16 AS nvarchar(4000)) AS c16, CAST(j.c17 AS nvarchar(4000)) AS c17, j.n FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.c3 AS c3, j.c4 AS c4, j.c5 AS c5, j.c6 AS c6, j.c7 AS c7, j.c8 AS c8, j.c9 AS c9, j.c10 AS c10, j.c11 AS c11, j.c12 AS c12, j.c13 AS c13, j.c14 AS c14, j.c15 AS c15, j.c16 AS c16, REPLACE(j.c17 COLLATE Latin1_General_BIN2, N'~q', NCHAR(34)) AS c17, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000), c5 nvarchar(4000), c6 nvarchar(4000), c7 nvarchar(4000), c8 nvarchar(4000), c9 nvarchar(4000), c10 nvarchar(4000), c11 nvarchar(4000), c12 nvarchar(4000), c13 nvarchar(4000), c14 nvarchar(4000), c15 nvarchar(4000), c16 nvarchar(4000), c17 nvarchar(4000)) j) j) m) AS excluded (capture, id, commit_lsn, first_event, last_event, row_count, created_us, expires_us, release_us, key_word, key_bits, state, requester, tenant, txid, tags, roles, details) WHERE t.capture = excluded.capture AND t.id = excluded.id; INSERT INTO "app"."__afterword_log_sets" (capture, id, commit_lsn, first_event, last_event, row_count, created_us, expires_us, release_us, key_word, key_bits, state, requester, tenant, txid, tags, roles, details) SELECT capture, id, commit_lsn, first_event, last_event, row_count, created_us, expires_us, release_us, key_word, key_bits, state, requester, tenant, txid, tags, roles, details FROM (SELECT c0, c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13, c14, c15, c16, c17 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, CAST(j.c4 AS bigint) AS c4, CAST(j.c5 AS bigint) AS c5, CAST(j.c6 AS bigint) AS c6, CAST(j.c7 AS bigint) AS c7, CAST(j.c8 AS bigint) AS c8, CAST(j.c9 AS bigint) AS c9, CAST(j.c10 AS bigint) AS c10, CAST(j.c11 AS nvarchar(4000)) AS c11, CAST(j.c12 AS nvarchar(4000)) AS c12, CAST(j.c13 AS nvarchar(4000)) AS c13, CAST(j.c14 AS nvarchar(4000)) AS c14, CAST(j.c15 AS nvarchar(4000)) AS c15, CAST(j.c16 AS nvarchar(4000)) AS c16, CAST(j.c17 AS nvarchar(4000)) AS c17, j.n FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.c3 AS c3, j.c4 AS c4, j.c5 AS c5, j.c6 AS c6, j.c7 AS c7, j.c8 AS c8, j.c9 AS c9, j.c10 AS c10, j.c11 AS c11, j.c12 AS c12, j.c13 AS c13, j.c14 AS c14, j.c15 AS c15, j.c16 AS c16, REPLACE(j.c17 COLLATE Latin1_General_BIN2, N'~q', NCHAR(34)) AS c17, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000), c5 nvarchar(4000), c6 nvarchar(4000), c7 nvarchar(4000), c8 nvarchar(4000), c9 nvarchar(4000), c10 nvarchar(4000), c11 nvarchar(4000), c12 nvarchar(4000), c13 nvarchar(4000), c14 nvarchar(4000), c15 nvarchar(4000), c16 nvarchar(4000), c17 nvarchar(4000)) j) j) m) AS excluded (capture, id, commit_lsn, first_event, last_event, row_count, created_us, expires_us, release_us, key_word, key_bits, state, requester, tenant, txid, tags, roles, details) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_log_sets" AS t WITH (FORCESEEK) WHERE t.capture = excluded.capture AND t.id = excluded.id)
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"-3265937679168596351\",\"c1\":\"0\",\"c2\":\"0\",\"c3\":\"0\",\"c4\":\"0\",\"c5\":\"0\",\"c6\":\"0\",\"c7\":\"0\",\"c11\":\"\",\"c15\":\"\",\"c16\":\"\",\"c17\":\"{~qrevision~q:0,~qtables~q:[],~qrules~q:{~qundo_roles~q:[]}}\"}]")

-- log sets: settle_sets
UPDATE "app"."__afterword_log_sets" SET state = CAST(@P1 AS nvarchar(4000)), release_us = NULL, settled_us = 1000 * DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) WHERE capture = -3265937679168596351 AND id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P2) j)
-- @P1: Text("undone")
-- @P2: Text("[1,2]")

-- log sets: find_sets
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "app"."__afterword_log_sets" t WHERE capture = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND ((requester = CAST(@P1 AS nvarchar(4000)) AND CAST(CAST(requester AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(CAST(@P1 AS nvarchar(4000)) AS nvarchar(max)) + N'|' AS varbinary(max))) OR tags LIKE '%<0b4cf541687a1148>%')) AND tags LIKE '%<0b4cf541687a1148>%' AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= @P2 THEN 'released' ELSE state END = CAST(@P3 AS nvarchar(4000)) AND id IN (SELECT owner FROM (SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE kind = -3265937679168596352 AND word = @P4 UNION ALL SELECT key_word, id, key_bits FROM "app"."__afterword_log_sets" WHERE key_word = @P5 AND capture + 0 = -3265937679168596351) w WHERE bits & @P6 <> 0) ORDER BY id + 0 DESC OFFSET @P8 ROWS FETCH NEXT @P7 ROWS ONLY
-- @P1: Text("ann")
-- @P2: Integer(9)
-- @P3: Text("held")
-- @P4: Integer(0)
-- @P5: Integer(0)
-- @P6: Integer(2)
-- @P7: Integer(20)
-- @P8: Integer(0)

-- log sets: find_sets
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "app"."__afterword_log_sets" t WHERE capture + 0 = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND ((requester = CAST(@P1 AS nvarchar(4000)) AND CAST(CAST(requester AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(CAST(@P1 AS nvarchar(4000)) AS nvarchar(max)) + N'|' AS varbinary(max))) OR tags LIKE '%<0b4cf541687a1148>%')) AND row_count >= @P2 AND row_count > 1 AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= @P3 THEN 'released' ELSE state END = CAST(@P4 AS nvarchar(4000)) ORDER BY id + 0 DESC OFFSET @P6 ROWS FETCH NEXT @P5 ROWS ONLY
-- @P1: Text("ann")
-- @P2: Integer(100)
-- @P3: Integer(9)
-- @P4: Text("held")
-- @P5: Integer(20)
-- @P6: Integer(0)

-- log sets: count_sets
SELECT count(*) FROM "app"."__afterword_log_sets" t WHERE capture = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND ((requester = CAST(@P1 AS nvarchar(4000)) AND CAST(CAST(requester AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(CAST(@P1 AS nvarchar(4000)) AS nvarchar(max)) + N'|' AS varbinary(max))) OR tags LIKE '%<0b4cf541687a1148>%')) AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= @P2 THEN 'released' ELSE state END = CAST(@P3 AS nvarchar(4000))
-- @P1: Text("ann")
-- @P2: Integer(9)
-- @P3: Text("held")

-- log sets: set_of_commit
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "app"."__afterword_log_sets" WHERE commit_lsn = @P1 AND created_us = @P2 AND capture + 0 = -3265937679168596351
-- @P1: Integer(9)
-- @P2: Integer(1)

-- log sets: due_for_release
SELECT TOP (100) id FROM "app"."__afterword_log_sets" WHERE release_us <= @P1 AND capture + 0 = -3265937679168596351 ORDER BY release_us
-- @P1: Integer(9)

-- log sets: held_log_totals
SELECT (SELECT CAST(sum(events) AS integer) FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 AND outcome IS NULL), count(*), min(created_us) FROM "app"."__afterword_log_sets" WHERE release_us = 9223372036854775807 AND capture + 0 = -3265937679168596351

-- log sets: scan_sets
SELECT TOP (100) id, created_us, CASE WHEN release_us IS NULL AND coalesce(settled_us, expires_us) < @P1 AND (SELECT TOP (1) 1 FROM "app"."__afterword_holds" h WHERE h.set_id = t.id) IS NULL THEN 1 ELSE 0 END FROM "app"."__afterword_log_sets" t WHERE capture = -3265937679168596351 AND id >= @P2 ORDER BY capture, id
-- @P1: Integer(9)
-- @P2: Integer(1)

-- log sets: first_needed_events
SELECT min(first_event), (SELECT min(id) FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351) FROM (SELECT TOP (100) first_event FROM "app"."__afterword_log_sets" WHERE capture = -3265937679168596351 ORDER BY capture, id) s

-- holds: store_holds
UPDATE t SET outcome = excluded.outcome FROM "app"."__afterword_holds" AS t WITH (FORCESEEK), (SELECT c0, c1, c2, c3, c4 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, CAST(j.c4 AS bigint) AS c4, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000)) j) m) AS excluded (capture, id, set_id, events, outcome) WHERE t.capture = excluded.capture AND t.id = excluded.id; INSERT INTO "app"."__afterword_holds" (capture, id, set_id, events, outcome) SELECT capture, id, set_id, events, outcome FROM (SELECT c0, c1, c2, c3, c4 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, CAST(j.c4 AS bigint) AS c4, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000), c4 nvarchar(4000)) j) m) AS excluded (capture, id, set_id, events, outcome) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_holds" AS t WITH (FORCESEEK) WHERE t.capture = excluded.capture AND t.id = excluded.id)
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"-3265937679168596351\",\"c1\":\"1\",\"c2\":\"2\",\"c3\":\"3\"}]")

-- holds: count_queued
UPDATE "app"."__afterword_holds" SET events = events + @P1 WHERE capture = -3265937679168596351 AND id = @P2
-- @P1: Integer(2)
-- @P2: Integer(1)

-- holds: end_holds
UPDATE "app"."__afterword_holds" SET outcome = 1 WHERE set_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND capture + 0 = -3265937679168596351 AND outcome + 0 IS NULL
-- @P1: Text("[1,2]")

-- holds: any_hold
SELECT TOP (1) id FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351

-- holds: ended_holds
SELECT TOP (100) id, set_id, outcome FROM "app"."__afterword_holds" WHERE outcome IS NOT NULL AND capture + 0 = -3265937679168596351 ORDER BY id + 0

-- holds: lasting_holds
SELECT id, set_id, outcome FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 AND id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND outcome + 0 IS NULL
-- @P1: Text("[1,2]")

-- holds: delete_by_id
DELETE FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 AND id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- bitmaps: add_bits
UPDATE t SET bits = "app"."__afterword_bitmaps".bits | excluded.bits FROM "app"."__afterword_bitmaps" AS t WITH (FORCESEEK), (SELECT c0, c1, c2, c3 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000)) j) m) AS excluded (kind, word, owner, bits) WHERE t.kind = excluded.kind AND t.word = excluded.word AND t.owner = excluded.owner; INSERT INTO "app"."__afterword_bitmaps" (kind, word, owner, bits) SELECT kind, word, owner, bits FROM (SELECT c0, c1, c2, c3 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS bigint) AS c1, CAST(j.c2 AS bigint) AS c2, CAST(j.c3 AS bigint) AS c3, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000), c2 nvarchar(4000), c3 nvarchar(4000)) j) m) AS excluded (kind, word, owner, bits) WHERE NOT EXISTS (SELECT 1 FROM "app"."__afterword_bitmaps" AS t WITH (FORCESEEK) WHERE t.kind = excluded.kind AND t.word = excluded.word AND t.owner = excluded.owner)
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"-3265937679168596350\",\"c1\":\"1\",\"c2\":\"2\",\"c3\":\"3\"}]")

-- bitmaps: bitmap_words
SELECT word, owner, bits FROM (SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE kind = -3265937679168596350 AND word IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)) w WHERE owner + 0 BETWEEN @P2 AND @P3
-- @P1: Text("[1,2]")
-- @P2: Integer(1)
-- @P3: Integer(9)

-- bitmaps: bitmap_words
SELECT word, owner, bits FROM (SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE kind = -3265937679168596352 AND word IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) UNION ALL SELECT key_word, id, key_bits FROM "app"."__afterword_log_sets" WHERE key_word IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P2) j) AND capture + 0 = -3265937679168596351) w WHERE owner + 0 BETWEEN @P3 AND @P4
-- @P1: Text("[1,2]")
-- @P2: Text("[1,2]")
-- @P3: Integer(1)
-- @P4: Integer(9)

-- bitmaps: queued_words
SELECT TOP (100) word, owner, bits FROM "app"."__afterword_bitmaps" WHERE owner IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND kind + 0 = -3265937679168596350 AND word >= @P2 ORDER BY word
-- @P1: Text("[1,2]")
-- @P2: Integer(1)

-- bitmaps: delete_bitmaps
DELETE FROM "app"."__afterword_bitmaps" WHERE owner IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND kind + 0 IN (-3265937679168596350, -3265937679168596349)
-- @P1: Text("[1,2]")

-- bitmaps: delete_bitmaps_between
DELETE FROM "app"."__afterword_bitmaps" WHERE owner BETWEEN @P1 AND @P2 AND kind + 0 IN (-3265937679168596348, -3265937679168596345)
-- @P1: Integer(1)
-- @P2: Integer(9)

-- marks: insert_mark
INSERT INTO "app"."__afterword_marks" (capture, id, token_hash, created_ms, purpose) VALUES (-3265937679168596351, @P1, @P2, DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()), CAST(@P3 AS nvarchar(4000)))
-- @P1: Integer(1)
-- @P2: Integer(-6336552689897750320)
-- @P3: Text("{}")

-- marks: update_mark
UPDATE "app"."__afterword_marks" SET purpose = CAST(@P1 AS nvarchar(4000)) WHERE capture = -3265937679168596351 AND id = @P2
-- @P1: Text("{}")
-- @P2: Integer(1)

-- marks: mark
SELECT id, token_hash, purpose, commit_lsn, event_id, is_applied FROM "app"."__afterword_marks" WHERE capture = -3265937679168596351 AND id = @P1
-- @P1: Integer(1)

-- marks: unsettled_undos
SELECT id, token_hash, purpose, commit_lsn, event_id, is_applied FROM "app"."__afterword_marks" WHERE capture = -3265937679168596351 AND id >= 72057594037927936 AND NOT (is_settled = 1)

-- marks: record_mark_read
UPDATE "app"."__afterword_marks" SET commit_lsn = @P1, event_id = @P2 WHERE capture = -3265937679168596351 AND id = @P3 AND commit_lsn IS NULL
-- @P1: Integer(9)
-- @P2: Integer(2)
-- @P3: Integer(1)

-- marks: set_mark_flag
UPDATE "app"."__afterword_marks" SET is_applied = 1 WHERE capture = -3265937679168596351 AND id = @P1 AND NOT (is_applied = 1)
-- @P1: Integer(1)

-- marks: prunable_marks
SELECT TOP (100) id FROM "app"."__afterword_marks" WHERE capture = -3265937679168596351 AND (commit_lsn < @P1 OR created_ms < @P2) AND (id < 72057594037927936 OR is_settled = 1 AND coalesce(event_id, 0) <= @P3) ORDER BY capture, id
-- @P1: Integer(9)
-- @P2: Integer(1)
-- @P3: Integer(2)

-- marks: delete_restored_blocks
DELETE FROM "app"."__afterword_journal" WHERE capture = 3265937679168596350 AND last_id BETWEEN @P1 AND @P2
-- @P1: Integer(1)
-- @P2: Integer(9)

-- retention: scan
SELECT TOP (100) t.id, CASE WHEN (NOT t.dead = 1 AND t.dispatched_at < CAST(@P1 AS datetime2) OR NOT t.dead = 1 AND t.state = 'suppressed' AND t.created_at < CAST(@P2 AS datetime2)) AND (SELECT 1 FROM "app"."change_sets" s WHERE s.id = t.change_set_id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected') IS NULL THEN 1 ELSE 0 END, CASE WHEN t.created_at < CAST(@P3 AS datetime2) THEN 1 ELSE 0 END FROM "app"."__outbox" t WHERE t.id >= @P4 ORDER BY t.id
-- @P1: Text("1970-01-01T00:00:00.0000000")
-- @P2: Text("1970-01-01T00:00:00.0000000")
-- @P3: Text("1970-01-01T00:00:00.0000000")
-- @P4: Integer(1)

-- retention: lock_expired
SELECT t.id FROM "app"."__outbox" t WITH (FORCESEEK, XLOCK, HOLDLOCK, ROWLOCK) WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND (NOT t.dead = 1 AND t.dispatched_at < CAST(@P2 AS datetime2) OR NOT t.dead = 1 AND t.state = 'suppressed' AND t.created_at < CAST(@P3 AS datetime2)) AND (SELECT 1 FROM "app"."change_sets" s WHERE s.id = t.change_set_id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected') IS NULL ORDER BY t.id
-- @P1: Text("[1,2]")
-- @P2: Text("1970-01-01T00:00:00.0000000")
-- @P3: Text("1970-01-01T00:00:00.0000000")

-- retention: delete_expired
DELETE d FROM "app"."__outbox" AS d WITH (FORCESEEK) WHERE id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- retention: delete_expired
DELETE d FROM "app"."__afterword_deliveries" AS d WITH (FORCESEEK) WHERE event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND state = 'accepted' AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = CAST(@P2 AS nvarchar(4000)) UNION ALL SELECT -4450840375673487157 AS sink_id)
-- @P1: Text("[1,2]")
-- @P2: Text("__outbox")

-- retention: delete_expired
DELETE d FROM "app"."__afterword_claims" AS d WITH (FORCESEEK) WHERE event_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND (SELECT 1 FROM "app"."__outbox" t WITH (FORCESEEK) WHERE t.id = d.event_id) IS NULL AND (SELECT 1 FROM "app"."__outbox" t WITH (FORCESEEK) WHERE t.id = d.compensated_by) IS NULL
-- @P1: Text("[1,2]")

-- retention: delete_expired
DELETE d FROM "app"."__afterword_claims" AS d WHERE compensated_by IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND (SELECT 1 FROM "app"."__outbox" t WITH (FORCESEEK) WHERE t.id = d.event_id) IS NULL AND (SELECT 1 FROM "app"."__outbox" t WITH (FORCESEEK) WHERE t.id = d.compensated_by) IS NULL
-- @P1: Text("[1,2]")

-- retention: scan
SELECT TOP (100) t.id, CASE WHEN NOT (t.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = t.id), '') <> 'force-rejected') AND coalesce(CASE WHEN t.state = 'undone' THEN t.reversed_at END, (SELECT decided_at FROM "app"."__afterword_terms" WHERE change_set_id = t.id), t.undo_window_expires_at) < CAST(@P1 AS datetime2) AND (t.reversed_at IS NULL OR (SELECT TOP (1) 1 FROM "app"."change_sets" s WHERE s.id + 0 < t.id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected') IS NULL) AND (SELECT TOP (1) 1 FROM "app"."__outbox" e WHERE e.change_set_id = t.id) IS NULL THEN 1 ELSE 0 END, CASE WHEN t.created_at < CAST(@P2 AS datetime2) THEN 1 ELSE 0 END FROM "app"."change_sets" t WHERE t.id >= @P3 ORDER BY t.id
-- @P1: Text("1970-01-01T00:00:00.0000000")
-- @P2: Text("1970-01-01T00:00:00.0000000")
-- @P3: Integer(1)

-- retention: lock_expired
SELECT t.id FROM "app"."change_sets" t WITH (FORCESEEK, XLOCK, HOLDLOCK, ROWLOCK) WHERE t.id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j) AND NOT (t.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = t.id), '') <> 'force-rejected') AND coalesce(CASE WHEN t.state = 'undone' THEN t.reversed_at END, (SELECT decided_at FROM "app"."__afterword_terms" WHERE change_set_id = t.id), t.undo_window_expires_at) < CAST(@P2 AS datetime2) AND (t.reversed_at IS NULL OR (SELECT TOP (1) 1 FROM "app"."change_sets" s WHERE s.id + 0 < t.id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected') IS NULL) AND (SELECT TOP (1) 1 FROM "app"."__outbox" e WHERE e.change_set_id = t.id) IS NULL ORDER BY t.id
-- @P1: Text("[1,2]")
-- @P2: Text("1970-01-01T00:00:00.0000000")

-- retention: delete_expired
DELETE FROM "app"."__afterword_reversals" WHERE delta_id IN (SELECT id FROM "app"."change_set_deltas" WHERE change_set_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j))
-- @P1: Text("[1,2]")

-- retention: delete_expired
DELETE d FROM "app"."change_set_deltas" AS d WHERE change_set_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- retention: delete_expired
DELETE d FROM "app"."__afterword_terms" AS d WHERE change_set_id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- retention: delete_expired
DELETE d FROM "app"."change_sets" AS d WITH (FORCESEEK) WHERE id IN (SELECT CAST(j.value AS bigint) FROM OPENJSON(@P1) j)
-- @P1: Text("[1,2]")

-- store: format_version
SELECT max(version) FROM "app"."__afterword_format"

-- store: started_relays
SELECT name FROM "app"."__afterword_relays"

-- store: count_live_leases_by_source
SELECT s.outbox, count(l.lease_id) FROM "app"."__afterword_sinks" s LEFT JOIN "app"."__afterword_leases" l ON l.sink_id = s.sink_id AND l.expires_ms > DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) WHERE s.deployment = CAST(@P1 AS nvarchar(4000)) GROUP BY s.outbox
-- @P1: Text("")

-- store: any_undelivered_event
SELECT TOP (1) 1 FROM "app"."__outbox" t WHERE t.dispatched_at IS NULL AND coalesce(t.state, '') <> 'suppressed'

-- store: delete_stalls
DELETE FROM stalls WHERE instance_id = @P1 OR expires_ms <= DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())
-- @P1: Integer(7)

-- store: insert_stalls
INSERT INTO stalls (instance_id, deployment, stalls, expires_ms) VALUES (@P1, CAST(@P2 AS nvarchar(4000)), CAST(@P3 AS nvarchar(4000)), DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) + 10000)
-- @P1: Integer(7)
-- @P2: Text("")
-- @P3: Text("[]")

-- store: live_stalls
SELECT stalls FROM stalls WHERE deployment = CAST(@P1 AS nvarchar(4000)) AND expires_ms > DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) ORDER BY instance_id
-- @P1: Text("")

-- index lease: insert_if_missing
INSERT INTO index_leases (index_id, version, instance_id, expires_ms, definition, generation) SELECT index_id, version, instance_id, expires_ms, definition, generation FROM (SELECT 5, 0, 0, 0, 0, 0) AS excluded (index_id, version, instance_id, expires_ms, definition, generation) WHERE NOT EXISTS (SELECT 1 FROM index_leases AS t WITH (FORCESEEK, UPDLOCK, HOLDLOCK) WHERE t.index_id = excluded.index_id)

-- index lease: generation
SELECT generation FROM index_leases WHERE index_id = 5 AND definition = 6

-- index lease: set_definition
UPDATE index_leases SET generation = generation + CASE WHEN definition = 6 THEN 0 ELSE 1 END, definition = 6 WHERE index_id = 5

-- index lease: acquire
UPDATE index_leases SET version = CASE WHEN version < (DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())) * 1000 THEN (DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())) * 1000 ELSE version + 1 END, instance_id = @P1, expires_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) + 10000, generation = generation + CASE WHEN definition = 6 THEN 0 ELSE 1 END, definition = 6 WHERE index_id = 5 AND (expires_ms <= DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) OR instance_id = @P2)
-- @P1: Integer(7)
-- @P2: Integer(8)

-- index lease: current
SELECT version, instance_id FROM index_leases WHERE index_id = 5

-- index lease: renew
UPDATE index_leases SET expires_ms = DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME()) + 10000 WHERE index_id = 5 AND version = @P1
-- @P1: Integer(9)

-- index lease: release
UPDATE index_leases SET expires_ms = 0 WHERE index_id = 5 AND version = @P1
-- @P1: Integer(9)

