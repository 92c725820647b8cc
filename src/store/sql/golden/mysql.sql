-- read: max_id
SELECT t.id FROM "app"."__outbox" t WHERE t.id IS NOT NULL ORDER BY t.id DESC LIMIT 1

-- read: unread_from
SELECT t."id", t."aggregate", t."op", t."payload", t."tenant", t."created_at", t."afterword_details", t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id >= 1 AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (SELECT 1 FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id = t.id AND (d.sink_id + 0 IN (5) OR d.sink_id + 0 = -4450840375673487157 AND d.finished LIKE '1%') LIMIT 1) IS NULL ORDER BY t.id LIMIT 100

-- read: unread_in_gaps
SELECT t."id", t."aggregate", t."op", t."payload", t."tenant", t."created_at", t."afterword_details", t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE (1 = 0 OR t.id BETWEEN 1 AND 9) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (SELECT coalesce(sum(CASE WHEN d.sink_id = -4450840375673487157 THEN 2 ELSE 1 END), 0) FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id = t.id AND (d.sink_id + 0 IN (5, 6) OR d.sink_id + 0 = -4450840375673487157 AND d.finished LIKE '1_1%')) < 2 AND NOT (t.id + 0 IN (2)) ORDER BY t.id LIMIT 100

-- read: pending_rows
SELECT t."id", t."aggregate", t."op", t."payload", t."tenant", t."created_at", t."afterword_details", t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id IN (1,2) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' ORDER BY t.id

-- read: delivery_rows
SELECT d.event_id, d.sink_id, d.state, d.attempts, d.finished FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id BETWEEN 1 AND 2 AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id)

-- read: delivery_rows
SELECT d.event_id, d.sink_id, d.state, d.attempts, d.finished FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id IN (1,3) AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id)

-- read: claims_by
SELECT event_id, sinks FROM "app"."__afterword_claims" WHERE event_id IN (1,2) AND event_id IS NOT NULL

-- read: store_claims
INSERT INTO "app"."__afterword_claims" (event_id, sinks) SELECT c0, c1 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.n FROM (SELECT c0, c1, n FROM JSON_TABLE('[{"c0":"1","c1":",5,"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c1')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE sinks = VALUES(sinks)

-- record: lock_events
SELECT t.id, dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id IN (1,2) ORDER BY t.id FOR UPDATE

-- record: store_deliveries
INSERT INTO "app"."__afterword_deliveries" (sink_id, tracked, event_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error) SELECT 5, TRUE, c0, c1, c2, c3, c4, c5, c6, c7 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.c3 AS c3, j.c4 AS c4, j.c5 AS c5, j.c6 AS c6, j.c7 AS c7, j.n FROM (SELECT c0, c1, c2, c3, c4, c5, c6, c7, n FROM JSON_TABLE('[{"c0":"1","c1":"-3","c2":"0","c3":"0","c4":"0","c6":"waiting"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 bigint PATH '$.c2', c3 bigint PATH '$.c3', c4 bigint PATH '$.c4', c5 bigint PATH '$.c5', c6 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c6', c7 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c7')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE key_hash = VALUES(key_hash), attempts = VALUES(attempts), failures = VALUES(failures), backoff_ms = VALUES(backoff_ms), due_ms = VALUES(due_ms), state = VALUES(state), error = VALUES(error)

-- record: store_summaries
INSERT INTO "app"."__afterword_deliveries" (event_id, sink_id, key_hash, state, finished) SELECT c0, -4450840375673487157, 0, 'accepted', c1 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.n FROM (SELECT c0, c1, n FROM JSON_TABLE('[{"c0":"1","c1":"101"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c1')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE finished = VALUES(finished)

-- record: mark_dispatched
UPDATE "app"."__outbox" AS t FORCE INDEX (PRIMARY) SET dispatched_at = UTC_TIMESTAMP(6) WHERE t.id IN (1,2) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed'

-- record: mark_dead
UPDATE "app"."__outbox" AS t FORCE INDEX (PRIMARY) SET dead = TRUE WHERE t.id IN (1,2) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed'

-- record: raise_attempts
UPDATE "app"."__outbox" AS t FORCE INDEX (PRIMARY) SET attempts = (SELECT max(d.attempts) FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id = t.id AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id)) WHERE t.id IN (1,2) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.attempts < (SELECT max(d.attempts) FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id = t.id AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id))

-- record: delete_obsolete_deliveries
DELETE d FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id IN (1,2) AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id) AND (d.state <> 'waiting' OR d.sink_id NOT IN (5)) AND (SELECT 1 FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id = d.event_id AND (t.dead OR dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed')) IS NULL

-- record: recorded_events_after
SELECT event_id FROM "app"."__afterword_deliveries" d WHERE event_id > 9 AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id) ORDER BY event_id LIMIT 4096

-- parking: parked_keys
SELECT k.c0, k.c1 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.n FROM (SELECT c0, c1, c2, n FROM JSON_TABLE('[{"c0":"5","c1":"-3","c2":"1"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 bigint PATH '$.c2')) u WHERE 1 = 1) j WHERE 1 = 1) k WHERE (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_waiting") WHERE t.key_hash = k.c1 AND t.sink_id = k.c0 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) IS NOT NULL OR k.c2 = 1 AND (SELECT 1 FROM "app"."__afterword_deliveries" AS b FORCE INDEX ("__afterword_deliveries_dead") WHERE b.key_hash = k.c1 AND b.sink_id = k.c0 AND b.state = 'dead' AND b.event_id + 0 < 9223372036854775807 ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL

-- parking: check_sinks
SELECT s.sink_id, coalesce((SELECT d.due_ms FROM "app"."__afterword_deliveries" d WHERE d.sink_id = s.sink_id AND d.due_ms IS NOT NULL ORDER BY d.due_ms LIMIT 1), CASE WHEN s.dead_blocks THEN CASE WHEN (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id = s.sink_id AND d.state = 'dead' LIMIT 1) IS NOT NULL THEN 9223372036854775807 END END), s.retried_ms, s.paused_ms FROM "app"."__afterword_sinks" s WHERE s.outbox = '__outbox'

-- parking: due_queue_heads
SELECT k.event_id, k.key_hash, k.attempts, k.failures, k.backoff_ms, k.replayed_ms, k.due_ms FROM "app"."__afterword_deliveries" AS k FORCE INDEX ("__afterword_deliveries_due") WHERE sink_id = 5 AND due_ms BETWEEN 0 AND 9 AND substring('1010000000000000000000000000000000000000000000000000000000000000', CAST(key_hash & 63 AS signed) + 1, 1) = '1' AND NOT (1 = 0) AND event_id + 0 = (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_waiting") WHERE t.key_hash = k.key_hash AND t.sink_id = 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) AND NOT ((SELECT 1 FROM "app"."__afterword_deliveries" AS b FORCE INDEX ("__afterword_deliveries_dead") WHERE b.key_hash = k.key_hash AND b.sink_id = 5 AND b.state = 'dead' AND b.event_id + 0 < k.event_id ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL) ORDER BY due_ms, event_id LIMIT 100

-- parking: queue_ends
SELECT k.c0, coalesce((SELECT t.event_id FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_waiting") WHERE t.key_hash = k.c0 AND t.sink_id = 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 7), 9223372036854775807) FROM (SELECT j.c0 AS c0, j.n FROM (SELECT c0, n FROM JSON_TABLE('[{"c0":"-3"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0')) u WHERE 1 = 1) j WHERE 1 = 1) k

-- parking: queues
SELECT t.event_id, t.key_hash, t.attempts, t.failures, t.backoff_ms, t.replayed_ms, t.due_ms FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_waiting") WHERE (1 = 0 OR t.key_hash = -3 AND t.sink_id = 5 AND t.event_id <= 9) AND t.state = 'waiting' AND NOT ((SELECT 1 FROM "app"."__afterword_deliveries" AS b FORCE INDEX ("__afterword_deliveries_dead") WHERE b.key_hash = t.key_hash AND b.sink_id = 5 AND b.state = 'dead' AND b.event_id + 0 < t.event_id ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL)

-- parking: queue_ends_behind_replays
SELECT k.c0, coalesce((SELECT t.event_id FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_waiting") WHERE t.key_hash = k.c0 AND t.sink_id = 5 AND t.state = 'waiting' AND (t.replayed_ms IS NULL OR t.failures > 0) ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 7), 9223372036854775807) FROM (SELECT j.c0 AS c0, j.n FROM (SELECT c0, n FROM JSON_TABLE('[{"c0":"-3"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0')) u WHERE 1 = 1) j WHERE 1 = 1) k

-- parking: queues_behind_replays
SELECT t.event_id, t.key_hash, t.attempts, t.failures, t.backoff_ms, t.replayed_ms, t.due_ms FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_waiting") WHERE (1 = 0 OR t.key_hash = -3 AND t.sink_id = 5 AND t.event_id <= 9) AND t.state = 'waiting' AND (t.replayed_ms IS NULL OR t.failures > 0)

-- parking: next_due_time
SELECT due_ms FROM "app"."__afterword_deliveries" WHERE sink_id = 5 AND due_ms > 9 ORDER BY due_ms LIMIT 1

-- parking: make_queue_heads_due
UPDATE "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) SET due_ms = 0 WHERE event_id IN (SELECT (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_waiting") WHERE t.key_hash = k.c0 AND t.sink_id = 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) FROM (SELECT j.c0 AS c0, j.n FROM (SELECT c0, n FROM JSON_TABLE('[{"c0":"-3"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0')) u WHERE 1 = 1) j WHERE 1 = 1) k WHERE NOT ((SELECT 1 FROM "app"."__afterword_deliveries" AS b FORCE INDEX ("__afterword_deliveries_dead") WHERE b.key_hash = k.c0 AND b.sink_id = 5 AND b.state = 'dead' AND b.event_id + 0 < (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_waiting") WHERE t.key_hash = k.c0 AND t.sink_id = 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL)) AND sink_id = 5 AND due_ms IS NULL

-- parking: make_queue_heads_due
UPDATE "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) SET due_ms = 0 WHERE event_id IN (SELECT (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_waiting") WHERE t.key_hash = k.c0 AND t.sink_id = 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) FROM (SELECT DISTINCT key_hash AS c0 FROM "app"."__afterword_deliveries" WHERE sink_id = 5 AND state = 'waiting') k WHERE NOT (1 = 0)) AND sink_id = 5 AND due_ms IS NULL

-- parking: recheck_holds
UPDATE "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) SET due_ms = 0 WHERE d.event_id IN (1,2) AND d.due_ms + 0 = 9223372036854775807 AND (SELECT 1 FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id = d.event_id AND t.state = 'pending_hold') IS NULL

-- supersessions: keys_with_dead_letters
SELECT t.key_hash FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_dead") WHERE t.state = 'dead' AND t.sink_id + 0 = 5 LIMIT 100

-- supersessions: keys_with_dead_letters
SELECT t.key_hash FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_due") WHERE t.sink_id = 5 AND t.due_ms IS NOT NULL AND t.replayed_ms IS NOT NULL LIMIT 100

-- supersessions: supersedable_by_key
SELECT t.event_id, t.key_hash, t.uncovered FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_dead") WHERE (1 = 0 OR t.key_hash = -3 AND t.sink_id = 5 AND t.event_id < 9) AND t.state = 'dead' AND coalesce(t.uncovered, '') <> '[]'

-- supersessions: supersedable_by_key
SELECT t.event_id, t.key_hash, t.uncovered FROM "app"."__afterword_deliveries" AS t FORCE INDEX ("__afterword_deliveries_waiting") WHERE (1 = 0 OR t.key_hash = -3 AND t.sink_id = 5 AND t.event_id < 9) AND t.state = 'waiting' AND t.replayed_ms IS NOT NULL AND coalesce(t.uncovered, '') <> '[]'

-- supersessions: supersede_all_dead_letters
UPDATE "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) SET uncovered = '[]' WHERE (d.state = 'dead' AND coalesce(d.uncovered, '') <> '[]' OR d.state = 'waiting' AND d.replayed_ms IS NOT NULL AND coalesce(d.uncovered, '') <> '[]') AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id)

-- supersessions: store_uncovered
UPDATE "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) SET uncovered = '[]' WHERE d.event_id IN (1,2) AND d.sink_id + 0 = 5

-- supersessions: later_events
SELECT event_id, uncovered, tracked, replays_whole FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id IN (1,2) AND d.sink_id + 0 = 5

-- sinks: registered_sinks
SELECT sink_id, deployment, name, state = 'active', dead_blocks, reads_rows, slot, added_ms, first_id, paused_ms, paused_by, stopped FROM "app"."__afterword_sinks" AS t WHERE t.outbox = '__outbox' ORDER BY deployment, name

-- sinks: sink_presence
SELECT sink_id, deployment, t.state = 'active' AND NOT EXISTS (SELECT 1 FROM "app"."__afterword_leases" l WHERE l.sink_id = t.sink_id AND l.expires_ms > CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)), (CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)) - unserved_ms FROM "app"."__afterword_sinks" AS t WHERE t.outbox = '__outbox' AND t.state = 'active'

-- sinks: lock_sinks
SELECT sink_id, paused_ms FROM "app"."__afterword_sinks" t WHERE outbox = '__outbox' ORDER BY sink_id FOR UPDATE

-- sinks: lock_active_sinks
SELECT sink_id, paused_ms FROM "app"."__afterword_sinks" t WHERE sink_id IN (1,2) AND state = 'active' ORDER BY sink_id FOR UPDATE

-- sinks: register_sink
INSERT INTO "app"."__afterword_sinks" (sink_id, outbox, deployment, name, state, dead_blocks, reads_rows) VALUES (5, '__outbox', '', 'hook', 'active', TRUE, FALSE) ON DUPLICATE KEY UPDATE state = 'active', dead_blocks = TRUE, reads_rows = FALSE

-- sinks: mark_added
UPDATE "app"."__afterword_sinks" SET added_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed), first_id = NULL WHERE sink_id = 5

-- sinks: assign_slot
UPDATE "app"."__afterword_sinks" SET slot = 0, first_id = 1 WHERE sink_id = 5

-- sinks: announcements
SELECT subscription FROM "app"."__afterword_sinks" WHERE sink_id = 5

-- sinks: mark_unserved
UPDATE "app"."__afterword_sinks" SET unserved_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) WHERE sink_id IN (1,2) AND unserved_ms IS NULL

-- sinks: store_announcement
UPDATE "app"."__afterword_sinks" SET emitting = '{}', announced_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) WHERE outbox = '__outbox' AND deployment = ''

-- sinks: mark_retiring
UPDATE "app"."__afterword_sinks" AS t SET state = 'retiring', paused_ms = NULL, paused_by = NULL, stopped = FALSE WHERE sink_id = 5 AND t.state = 'active' AND NOT EXISTS (SELECT 1 FROM "app"."__afterword_leases" l WHERE l.sink_id = t.sink_id AND l.expires_ms > CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed))

-- sinks: mark_retired
UPDATE "app"."__afterword_sinks" SET state = 'retired' WHERE state = 'retiring' AND sink_id IN (1,2)

-- sinks: retiring_or_removable_sinks
SELECT sink_id FROM "app"."__afterword_sinks" AS t WHERE t.outbox = '__outbox' AND (t.state = 'retiring' OR CASE WHEN t.state = 'retired' AND (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id AND d.state = 'dead' LIMIT 1) IS NULL THEN (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id OR d.sink_id + 0 = -4450840375673487157 AND substring(d.finished, CAST(t.slot AS signed) + 1, 1) = '1' LIMIT 1) ELSE 1 END IS NULL)

-- sinks: delete_removable_sinks
DELETE t FROM "app"."__afterword_sinks" AS t WHERE CASE WHEN t.state = 'retired' AND (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id AND d.state = 'dead' LIMIT 1) IS NULL THEN (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id OR d.sink_id + 0 = -4450840375673487157 AND substring(d.finished, CAST(t.slot AS signed) + 1, 1) = '1' LIMIT 1) ELSE 1 END IS NULL AND sink_id IN (1,2)

-- leases: subscribers
SELECT l.lease_id, l.instance_id, l.shards, l.expires_ms - (CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)), (CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)) - s.announced_ms, s.sink_id, l.leaving, l.subscription, s.subscription, s.emitting, s.paused_ms FROM "app"."__afterword_sinks" s LEFT JOIN "app"."__afterword_leases" l ON l.sink_id = s.sink_id WHERE s.sink_id IN (1,2)

-- leases: live_leases
SELECT sink_id, instance_id, shards, instance FROM "app"."__afterword_leases" WHERE expires_ms > CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) AND sink_id IN (SELECT sink_id FROM "app"."__afterword_sinks" AS t WHERE t.outbox = '__outbox') ORDER BY instance, instance_id

-- leases: leased_shards
SELECT sink_id, lease_id, shards FROM "app"."__afterword_leases" WHERE sink_id IN (1,2)

-- leases: lock_leases
SELECT sink_id, lease_id FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.n FROM (SELECT c0, c1, n FROM JSON_TABLE('[{"c0":"5","c1":"4"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1')) u WHERE 1 = 1) j WHERE 1 = 1) k STRAIGHT_JOIN "app"."__afterword_leases" t FORCE INDEX (PRIMARY) WHERE t.sink_id = k.c0 AND t.lease_id = k.c1 ORDER BY sink_id, lease_id LOCK IN SHARE MODE

-- leases: store_leases
INSERT INTO "app"."__afterword_leases" (sink_id, lease_id, shards, leaving, subscription, instance_id, instance, expires_ms) SELECT c0, c1, c2, c3 = 1, c4, 7, 'host:1', CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) + 10000 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.c3 AS c3, j.c4 AS c4, j.n FROM (SELECT c0, c1, c2, c3, c4, n FROM JSON_TABLE('[{"c0":"5","c1":"4","c2":"1","c3":"0"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 bigint PATH '$.c2', c3 bigint PATH '$.c3', c4 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c4')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE shards = VALUES(shards), leaving = VALUES(leaving), expires_ms = VALUES(expires_ms)

-- leases: lock_all_leases
SELECT sink_id, lease_id FROM "app"."__afterword_leases" t WHERE sink_id IN (SELECT sink_id FROM "app"."__afterword_sinks" s WHERE s.outbox = '__outbox') ORDER BY sink_id, lease_id FOR UPDATE

-- leases: evict_leases
DELETE FROM "app"."__afterword_leases" WHERE sink_id IN (5) AND NOT (lease_id + 0 IN (4)) AND (expires_ms <= CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) OR instance_id IN (8))

-- leases: delete_leases
DELETE FROM "app"."__afterword_leases" WHERE sink_id IN (5) AND lease_id IN (4)

-- leases: delete_leases_of_sink
DELETE FROM "app"."__afterword_leases" WHERE sink_id = 5

-- controls: pause_sink
UPDATE "app"."__afterword_sinks" SET paused_ms = coalesce(paused_ms, CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)), paused_by = 'ann' WHERE sink_id = 5

-- controls: pause_running_sink
UPDATE "app"."__afterword_sinks" SET paused_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed), paused_by = 'ann' WHERE sink_id = 5 AND paused_ms IS NULL

-- controls: resume_sink
UPDATE "app"."__afterword_sinks" SET paused_ms = NULL, paused_by = NULL, stopped = FALSE WHERE sink_id = 5 AND paused_by = 'ann'

-- controls: confirm_pause
UPDATE "app"."__afterword_sinks" SET stopped = TRUE WHERE sink_id = 5 AND paused_ms = 9

-- controls: mark_retried
UPDATE "app"."__afterword_sinks" SET retried_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) WHERE sink_id = 5

-- controls: backing_off
SELECT event_id FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE event_id > 1 AND sink_id + 0 = 5 AND due_ms + 0 > 9 AND due_ms + 0 < 9223372036854775807 AND failures > 0 ORDER BY event_id LIMIT 4096

-- controls: skip_backoff
UPDATE "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) SET backoff_ms = CASE WHEN backoff_ms > due_ms - 9 THEN backoff_ms - (due_ms - 9) ELSE 0 END, due_ms = 1 WHERE event_id IN (1,2) AND sink_id + 0 = 5 AND due_ms + 0 > 9 AND due_ms + 0 < 9223372036854775807

-- controls: extend_reservation
UPDATE "app"."__afterword_sinks" SET reserved_us = CASE WHEN reserved_us - (CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)) * 1000 BETWEEN 0 AND 10000000 THEN reserved_us ELSE (CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)) * 1000 END + 10000000 WHERE sink_id = 5

-- controls: reserved_for
SELECT reserved_us - (CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)) * 1000 FROM "app"."__afterword_sinks" WHERE sink_id = 5

-- dispositions: insert_dispositions
INSERT INTO "app"."__afterword_dispositions" (capture, bucket, recorded_ms, nonce, discarded_by, entries) SELECT -4450840375673487157, c0, CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed), 3, 'ann', c1 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.n FROM (SELECT c0, c1, n FROM JSON_TABLE('[{"c0":"0","c1":"[]"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c1')) u WHERE 1 = 1) j WHERE 1 = 1) m

-- dispositions: dispositions_in
SELECT bucket, recorded_ms, discarded_by, entries FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket IN (1,2) AND discarded_by IS NOT NULL ORDER BY bucket, recorded_ms

-- dispositions: last_discarded_bucket
SELECT bucket FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket >= 1 AND discarded_by IS NOT NULL ORDER BY capture DESC, bucket DESC LIMIT 1

-- dispositions: first_bucket
SELECT bucket FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket >= 1 ORDER BY capture, bucket LIMIT 1

-- dispositions: empty_buckets
SELECT k.c0 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.n FROM (SELECT c0, c1, c2, n FROM JSON_TABLE('[{"c0":"1","c1":"1024","c2":"2047"},{"c0":"2","c1":"2048","c2":"3071"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 bigint PATH '$.c2')) u WHERE 1 = 1) j WHERE 1 = 1) k WHERE (SELECT 1 FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND p.bucket = k.c0 LIMIT 1) IS NOT NULL AND (SELECT 1 FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id BETWEEN k.c1 AND k.c2 ORDER BY t.id LIMIT 1) IS NULL

-- dispositions: delete_dispositions
DELETE FROM "app"."__afterword_dispositions" WHERE capture = -4450840375673487157 AND bucket IN (1,2) AND recorded_ms < (CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)) - 10000

-- admin: backlog
WITH held AS  (SELECT key_hash AS c0 FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms = 9223372036854775807) SELECT b.events, (SELECT t.created_at FROM "app"."__outbox" t WHERE t.id = b.oldest), b.oldest, (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = r.event_id AND CAST(t."tenant" AS char) = 'acme') IS NOT NULL), (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND state = 'dead' AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = r.event_id AND CAST(t."tenant" AS char) = 'acme') IS NOT NULL), (SELECT error FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = r.event_id AND CAST(t."tenant" AS char) = 'acme') IS NOT NULL ORDER BY failures DESC LIMIT 1) FROM (SELECT count(*) AS events, min(t.id) AS oldest FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND NOT (coalesce(t.state, '') = 'pending_hold') AND CASE WHEN (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5) IS NULL THEN CASE WHEN (SELECT 1 FROM "app"."__afterword_deliveries" f WHERE f.event_id = t.id AND f.sink_id = -4450840375673487157 AND substring(f.finished, CAST((SELECT slot FROM "app"."__afterword_sinks" WHERE sink_id = 5) AS signed) + 1, 1) = '1') IS NOT NULL THEN 0 ELSE 1 END ELSE (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state = 'waiting' AND d.key_hash NOT IN (SELECT c0 FROM held)) END = 1 AND CAST(t."tenant" AS char) = 'acme') b

-- admin: blocked_by_dead
SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE r.sink_id + 0 = 5 AND r.state = 'waiting' AND (SELECT 1 FROM "app"."__afterword_deliveries" AS b FORCE INDEX ("__afterword_deliveries_dead") WHERE b.key_hash = r.key_hash AND b.sink_id = 5 AND b.state = 'dead' AND b.event_id + 0 < r.event_id ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL

-- admin: held_totals
SELECT b.events, b.sets, (SELECT t.created_at FROM "app"."__outbox" t WHERE t.id = b.oldest) FROM (SELECT count(*) AS events, count(DISTINCT m.change_set_id) AS sets, min(CASE WHEN m.change_set_id IS NOT NULL THEN t.id END) AS oldest FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) LEFT JOIN "app"."__afterword_terms" m ON m.change_set_id = t.change_set_id AND m.approver_roles IS NOT NULL WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND coalesce(t.state, '') = 'pending_hold') b

-- admin: dead_groups
SELECT sink_id, coalesce(error, ''), count(*), max(event_id) FROM "app"."__afterword_deliveries" AS r FORCE INDEX ("__afterword_deliveries_dead") WHERE r.state = 'dead' AND sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox') AND event_id + 0 <= 9 GROUP BY sink_id, coalesce(error, '') ORDER BY 3 DESC, 4 DESC LIMIT 20

-- admin: unread_ids
SELECT t.id FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE (1 = 0 OR t.id BETWEEN 1 AND 9 OR t.id BETWEEN 10 AND 9223372036854775807) AND NOT (t.id + 0 IN (2)) ORDER BY t.id LIMIT 100

-- admin: next_ids
SELECT r.event_id FROM "app"."__afterword_deliveries" AS r FORCE INDEX ("__afterword_deliveries_waiting") WHERE r.key_hash = -3 AND r.sink_id = 5 AND r.state = 'waiting' AND r.event_id > 1 ORDER BY r.key_hash ASC, r.sink_id ASC, r.event_id ASC LIMIT 100

-- admin: filtered_rows
SELECT t."id", t."aggregate", t."op", t."payload", t."tenant", t."created_at", t."afterword_details", t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "app"."__outbox" t WHERE t.id < 9 AND t.dispatched_at IS NULL AND (t.dead OR (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.state = 'dead' LIMIT 1) IS NOT NULL) ORDER BY t.id DESC LIMIT 100

-- admin: event_progress
SELECT t.id, t.dispatched_at, t.attempts, t.dead, coalesce(t.state, '') = 'pending_hold', coalesce(t.state, '') = 'suppressed', (SELECT compensated_by FROM "app"."__afterword_claims" c WHERE c.event_id = t.id) IS NOT NULL, t.dispatched_at IS NOT NULL FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id IN (1,2) ORDER BY t.id

-- admin: full_delivery_rows
SELECT event_id, sink_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error, finished FROM "app"."__afterword_deliveries" d WHERE d.event_id IN (1,2) AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id)

-- admin: mark_replayed
UPDATE "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) SET replayed_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed), replays_whole = TRUE WHERE event_id IN (1,2) AND sink_id = 5

-- admin: orphans
SELECT event_id, key_hash FROM "app"."__afterword_deliveries" AS d WHERE d.state = 'dead' AND d.sink_id + 0 = 5 AND coalesce(d.error, '') = 'gone' AND (SELECT 1 FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id = d.event_id) IS NULL

-- admin: delete_deliveries
DELETE d FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id IN (1,2) AND d.sink_id + 0 = 5

-- admin: accepted_orphans
SELECT d.event_id FROM "app"."__afterword_deliveries" d WHERE d.state = 'accepted' AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id) AND (SELECT 1 FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id = d.event_id) IS NULL LIMIT 9

-- admin: delete_accepted_orphans
DELETE d FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id IN (1,2) AND d.state = 'accepted' AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id) AND (SELECT 1 FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id = d.event_id) IS NULL

-- admin: reopen_events
UPDATE "app"."__outbox" AS t FORCE INDEX (PRIMARY) SET dispatched_at = NULL, dead = FALSE WHERE t.id IN (1,2)

-- epochs: identify
SELECT <server>, <epochs>, <table>, <last_id>, CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)

-- epochs: observe
SELECT <server>, <epochs>, <table>, <started_at>, <last_id>, CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed), e.epoch, e.server, e.origin, e.table_id, e.id_column, e.recorded_id, e.recorded_ms, e.fingerprint, e.error, (SELECT 1 FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id = e.recorded_id AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' LIMIT 1), <row_security_fix> FROM "app"."__afterword_epochs" e WHERE name = '__outbox' AND e.epoch = (SELECT max(epoch) FROM "app"."__afterword_epochs" WHERE name = '__outbox')

-- epochs: list_epochs
SELECT epoch, began_ms, after_id, max_id, lost_id, diverged, error FROM "app"."__afterword_epochs" WHERE name = '__outbox' ORDER BY epoch

-- epochs: lock_epochs
SELECT 1 FROM "app"."__afterword_epochs" t WHERE name = '__outbox' ORDER BY epoch FOR UPDATE

-- epochs: highest_id_below
SELECT t."id" FROM "app"."__outbox" t WHERE t."id" < 9 ORDER BY t."id" DESC LIMIT 1

-- epochs: insert_epoch
INSERT INTO "app"."__afterword_epochs" (name, server, origin, table_id, id_column, epoch, began_ms, after_id, max_id, recorded_id, recorded_ms, lost_id, fingerprint, diverged) VALUES ('__outbox', '', '', '', 'id', 0, 0, 0, 0, 0, 0, NULL, NULL, FALSE) ON DUPLICATE KEY UPDATE name = name

-- epochs: update_epoch
UPDATE "app"."__afterword_epochs" SET server = '', recorded_ms = 0 WHERE name = '__outbox' AND epoch = 1

-- epochs: raise_recorded_id
UPDATE "app"."__afterword_epochs" SET recorded_id = 9, recorded_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed), fingerprint = 'f' WHERE name = '__outbox' AND epoch = 1 AND recorded_id < 9

-- epochs: first_id_above_generator
SELECT t."id" FROM "app"."__outbox" t WHERE t."id" > <last_id> AND t."id" <= 9 ORDER BY t."id" LIMIT 1

-- epochs: first_new_id
SELECT t.id FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.id > 4 AND (t."created_at" IS NULL OR NOT (t."created_at" < '1970-01-01 00:00:00.000000')) ORDER BY t.id LIMIT 1

-- epochs: highest_old_id
SELECT t."id" FROM "app"."__outbox" t WHERE t.id < 9 AND NOT (dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.id > 4 AND (t."created_at" IS NULL OR NOT (t."created_at" < '1970-01-01 00:00:00.000000'))) ORDER BY t."id" DESC LIMIT 1

-- epochs: first_restarted_id
SELECT t.id FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.id <= 4 AND NOT (t."created_at" < '1970-01-01 00:00:00.000000') AND t."created_at" < '1970-01-01 00:00:00.001000' ORDER BY t.id LIMIT 1

-- epochs: count_rows_to_move
SELECT count(*) FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (t.id > 9 OR t."id" <= 4)

-- epochs: lock_rows_to_move
SELECT t.id FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id > 1 AND t.id < 9 AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (t.id > 9 OR t."id" <= 4) ORDER BY t.id LIMIT 4096 FOR UPDATE

-- epochs: move_rows
UPDATE (SELECT j.c0 AS c0, j.c1 AS c1, j.n FROM (SELECT c0, c1, n FROM JSON_TABLE('[{"c0":"1","c1":"9"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1')) u WHERE 1 = 1) j WHERE 1 = 1) m STRAIGHT_JOIN "app"."__outbox" AS t FORCE INDEX (PRIMARY) SET id = m.c1 WHERE t.id = m.c0

-- epochs: move_rows
UPDATE (SELECT j.c0 AS c0, j.c1 AS c1, j.n FROM (SELECT c0, c1, n FROM JSON_TABLE('[{"c0":"1","c1":"9"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1')) u WHERE 1 = 1) j WHERE 1 = 1) m STRAIGHT_JOIN "app"."__afterword_claims" AS t SET compensated_by = m.c1 WHERE t.compensated_by = m.c0

-- epochs: fingerprint_cells
SELECT t."created_at" FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id = 9

-- epochs: is_first_row_pending
SELECT dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id IS NOT NULL ORDER BY t.id LIMIT 1

-- epochs: any_delivery
SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id) LIMIT 1

-- epochs: delete_stale_deliveries
DELETE d FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id) AND (d.event_id <= 9 OR (SELECT 1 FROM "app"."__outbox" AS t FORCE INDEX (PRIMARY) WHERE t.id = d.event_id) IS NULL)

-- relay: unread_from
SELECT t."afterword_order", NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, t."id", t."aggregate", t."aggregate", t."op" FROM "app"."events" AS t WHERE t."afterword_order" >= 1 AND t."published_at" IS NULL AND (SELECT coalesce(sum(CASE WHEN d.sink_id = -7842489710974885609 THEN 2 ELSE 1 END), 0) FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id = t."afterword_order" AND (d.sink_id + 0 IN (5, 6) OR d.sink_id + 0 = -7842489710974885609 AND d.finished LIKE '1_1%')) < 2 ORDER BY t."afterword_order" LIMIT 100

-- relay: mark_dispatched
UPDATE "app"."events" AS t SET "published_at" = UTC_TIMESTAMP(6) WHERE t."afterword_order" IN (1,2) AND t."published_at" IS NULL

-- relay: any_still_pending
SELECT 1 FROM "app"."events" AS t WHERE t."afterword_order" IN (1,2) AND t."published_at" IS NULL LIMIT 1

-- relay: reopen_events
UPDATE "app"."events" AS t SET "published_at" = NULL WHERE t."afterword_order" IN (1,2)

-- relay: arrivals
SELECT arrivals FROM "app"."__afterword_relays" AS r WHERE r.name = 'app.events'

-- relay: set_arrivals
UPDATE "app"."__afterword_relays" AS r SET arrivals = '[]' WHERE r.name = 'app.events'

-- relay: unnumbered_keys
SELECT t."id" FROM "app"."events" AS t WHERE "afterword_order" IS NULL AND "published_at" IS NULL ORDER BY t."id", afterword_arrival LIMIT 8192

-- relay: last_number
SELECT numbered FROM "app"."__afterword_relays" AS r WHERE r.name = 'app.events'

-- relay: lock_last_number
UPDATE "app"."__afterword_relays" AS r SET numbered = r.numbered WHERE r.name = 'app.events' AND r.numbered = 9

-- relay: assign_numbers
UPDATE (SELECT j.c0 AS c0, j.n FROM (SELECT c0, n FROM JSON_TABLE('[{"c0":"1"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0')) u WHERE 1 = 1) j WHERE 1 = 1) m STRAIGHT_JOIN "app"."events" AS t FORCE INDEX (PRIMARY) SET "afterword_order" = (SELECT numbered FROM "app"."__afterword_relays" AS r WHERE r.name = 'app.events') + m.n WHERE t."id" = m.c0

-- relay: advance_last_number
UPDATE "app"."__afterword_relays" AS r SET numbered = coalesce((SELECT max("afterword_order") FROM "app"."events" WHERE "afterword_order" > r.numbered), r.numbered) WHERE r.name = 'app.events'

-- relay: relay_markers
SELECT name, marker FROM "app"."__afterword_relays"

-- relay with random ids: any_without_arrival
SELECT 1 FROM "app"."events" AS t WHERE "afterword_order" IS NULL AND "published_at" IS NULL AND afterword_arrival IS NULL LIMIT 1

-- relay with random ids: unnumbered_keys_by_creation
SELECT w.c0 FROM (SELECT u.*, max(CASE WHEN arrival > 0 THEN 0 ELSE 1 END) OVER (PARTITION BY key_hash, is_new) AS needs_time FROM (SELECT t."id" AS c0, 0 AS arrival, CASE WHEN 0 = 0 THEN 0 ELSE 1 END AS is_new, t."created_at" AS created, SHA2(t."aggregate", 256) AS key_hash FROM "app"."events" AS t WHERE 1 = 1 AND 1 = 1) u) w ORDER BY is_new, CASE WHEN needs_time = 0 THEN arrival END, created, arrival LIMIT 8192

-- relay with random ids: failing_row
SELECT w.c0 FROM (SELECT c0, arrival, created, CASE WHEN arrival > 0 THEN 0 ELSE 1 END AS lacks_arrival, max(CASE WHEN arrival > 0 THEN 0 ELSE 1 END) OVER (PARTITION BY key_hash, is_new) AS needs_time, count(*) OVER (PARTITION BY key_hash, is_new) AS row_count, count(*) OVER (PARTITION BY key_hash, is_new, created) AS ties, max(arrival) OVER (PARTITION BY key_hash, is_new ORDER BY created, arrival ROWS UNBOUNDED PRECEDING) AS highest_arrival FROM (SELECT t."aggregate" AS c0, 0 AS arrival, CASE WHEN 0 = 0 THEN 0 ELSE 1 END AS is_new, t."created_at" AS created, SHA2(t."aggregate", 256) AS key_hash FROM "app"."events" AS t WHERE 1 = 1 AND 1 = 1) u) w WHERE lacks_arrival = 1 AND ties > 1 OR needs_time = 1 AND (created IS NULL AND row_count > 1 OR arrival < highest_arrival) LIMIT 1

-- leadership: insert_slot_if_missing
INSERT INTO "app"."__afterword_logs" (slot, deployment, lease_id, instance_id, instance, expires_ms) VALUES ('afterword', '', 0, 0, '', 0) ON DUPLICATE KEY UPDATE slot = slot

-- leadership: leader
SELECT instance_id, expires_ms > CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed), deployment, instance, bookmark, trouble, requests FROM "app"."__afterword_logs" WHERE slot = 'afterword'

-- leadership: check_leadership
SELECT 1 FROM "app"."__afterword_logs" WHERE slot = 'afterword' AND lease_id = 4

-- leadership: renew_leadership
UPDATE "app"."__afterword_logs" SET expires_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) + 10000 WHERE slot = 'afterword' AND lease_id = 4

-- leadership: acquire_leadership
UPDATE "app"."__afterword_logs" SET deployment = '', lease_id = 4, instance_id = 7, instance = 'host:1', expires_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) + 10000 WHERE slot = 'afterword' AND (1 = 0 OR deployment = '' AND (expires_ms <= CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) OR instance_id IN (8,7)))

-- leadership: resign_leadership
UPDATE "app"."__afterword_logs" SET lease_id = 0, expires_ms = 0 WHERE slot = 'afterword' AND lease_id = 4

-- leadership: end_expired_leadership
UPDATE "app"."__afterword_logs" SET lease_id = 0 WHERE slot = 'afterword' AND expires_ms <= CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)

-- checkpoints: store_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = coalesce('{}', bookmark), partitions = coalesce(NULL, partitions), trouble = NULL, cursors = '{}', buffered = '{}', expires_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) + 10000 WHERE slot = 'afterword' AND lease_id = 4

-- checkpoints: buffered_events
SELECT buffered FROM "app"."__afterword_logs" WHERE slot = 'afterword' AND expires_ms > CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)

-- checkpoints: store_first_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = '{}', deployment = '' WHERE slot = 'afterword' AND bookmark IS NULL

-- checkpoints: slot_column
SELECT cursors FROM "app"."__afterword_logs" WHERE slot = 'afterword'

-- checkpoints: amend_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = 'new' WHERE slot = 'afterword' AND lease_id = 0 AND bookmark = 'old'

-- checkpoints: replace_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = NULL, partitions = NULL, trouble = NULL, requests = NULL WHERE slot = 'afterword'

-- checkpoints: lock_snapshot_requests
SELECT requests FROM "app"."__afterword_logs" t WHERE slot = 'afterword' AND bookmark IS NOT NULL FOR UPDATE

-- checkpoints: store_snapshot_requests
UPDATE "app"."__afterword_logs" SET requests = '{}' WHERE slot = 'afterword'

-- journal: insert_block_part
INSERT INTO "app"."__afterword_journal" (capture, last_id, part, first_id, created_at, kept_ms, events) SELECT c0, c1, c2, c3, c4, c5, c6 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.c3 AS c3, j.c4 AS c4, j.c5 AS c5, j.c6 AS c6, j.n FROM (SELECT c0, c1, c2, c3, c4, c5, c6, n FROM JSON_TABLE('[{"c0":"3","c1":"9","c2":"0","c3":"1","c6":"AA"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 bigint PATH '$.c2', c3 bigint PATH '$.c3', c4 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c4', c5 bigint PATH '$.c5', c6 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c6')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE capture = capture

-- journal: block_parts
SELECT first_id, last_id, events FROM "app"."__afterword_journal" t WHERE capture = 3 AND last_id = (SELECT last_id FROM "app"."__afterword_journal" b WHERE capture = 3 AND last_id >= 1 AND kept_ms IS NOT NULL ORDER BY capture, last_id, part LIMIT 1) ORDER BY part

-- journal: block_time
SELECT b.created_at FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= 1 ORDER BY capture, last_id, part LIMIT 1

-- journal: listed_blocks
SELECT first_id, last_id, kept_ms FROM "app"."__afterword_journal" t WHERE capture = -3265937679168596351 AND last_id <= coalesce((SELECT last_id FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= 9 ORDER BY capture, last_id, part LIMIT 1), 9) AND first_id < 9 AND part = 0 AND (kept_ms >= 1 OR last_id + 0 >= 5) ORDER BY capture DESC, last_id DESC LIMIT 100

-- journal: empty_buckets
SELECT k.c0 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.n FROM (SELECT c0, c1, c2, n FROM JSON_TABLE('[{"c0":"1","c1":"1024","c2":"2047"},{"c0":"2","c1":"2048","c2":"3071"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 bigint PATH '$.c2')) u WHERE 1 = 1) j WHERE 1 = 1) k WHERE (SELECT 1 FROM "app"."__afterword_dispositions" p WHERE p.capture = -3265937679168596351 AND p.bucket = k.c0 LIMIT 1) IS NOT NULL AND (SELECT 1 FROM "app"."__afterword_spool" AS t FORCE INDEX (PRIMARY) WHERE t.id BETWEEN k.c1 AND k.c2 ORDER BY t.id LIMIT 1) IS NULL AND coalesce((SELECT b.first_id FROM "app"."__afterword_journal" b WHERE b.capture = -3265937679168596351 AND b.last_id >= k.c1 ORDER BY b.capture, b.last_id LIMIT 1), 9223372036854775807) > k.c2

-- journal: event_schemas
SELECT id, definition FROM "app"."__afterword_event_schemas" WHERE id IN (1,2)

-- journal: max_journal_id
SELECT last_id FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 ORDER BY capture DESC, last_id DESC LIMIT 1

-- journal: prunable_blocks
SELECT last_id, kept_ms FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= 1 AND last_id < 9 AND kept_ms IS NULL AND (first_id < last_id OR (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = b.last_id) IS NULL) ORDER BY capture, last_id LIMIT 100

-- journal: delete_blocks
DELETE FROM "app"."__afterword_journal" WHERE capture = -3265937679168596351 AND last_id IN (1,2)

-- journal: insert_event_schema
INSERT INTO "app"."__afterword_event_schemas" (id, definition) SELECT c0, c1 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.n FROM (SELECT c0, c1, n FROM JSON_TABLE('[{"c0":"1","c1":"{}"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c1')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE id = id

-- retry store: insert_parked_events
INSERT INTO "app"."__afterword_spool" (id, lsn, place, name, aggregate, op, created_at, event) SELECT c0, c1, c2, c3, c4, c5, c6, c7 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.c3 AS c3, j.c4 AS c4, j.c5 AS c5, j.c6 AS c6, j.c7 AS c7, j.n FROM (SELECT c0, c1, c2, c3, c4, c5, c6, c7, n FROM JSON_TABLE('[]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 bigint PATH '$.c2', c3 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c3', c4 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c4', c5 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c5', c6 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c6', c7 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c7')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE id = id

-- retry store: pending_rows
SELECT t.id, t.aggregate, t.op, t.event, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM "app"."__afterword_spool" AS t WHERE t.id IN (1,2) AND 1 = 1 ORDER BY t.id

-- retry store: forget_log_positions
UPDATE "app"."__afterword_spool" SET lsn = 0 WHERE lsn > 0

-- retry store: parked_since
SELECT (SELECT key_hash FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state <> 'accepted' AND d.replayed_ms IS NULL), lsn, place FROM "app"."__afterword_spool" t WHERE lsn > 0 AND lsn >= 9 ORDER BY lsn DESC, place DESC LIMIT 100000

-- retry store: parked_from_id
SELECT key_hash, event_id FROM "app"."__afterword_deliveries" d WHERE event_id BETWEEN 9 AND 100009 AND sink_id + 0 = 5 AND d.state <> 'accepted' AND d.replayed_ms IS NULL

-- retry store: any_blocking_event_before
SELECT 1 FROM "app"."__afterword_spool" t WHERE aggregate = 'orders' AND id < 9 AND (SELECT w.state FROM "app"."__afterword_deliveries" w WHERE w.event_id = t.id AND w.sink_id = 5) IN ('waiting', 'dead') ORDER BY aggregate, id LIMIT 1

-- retry store: make_due
UPDATE "app"."__afterword_deliveries" AS u FORCE INDEX (PRIMARY) SET due_ms = 0 WHERE event_id IN (1,2) AND sink_id + 0 = 5

-- retry store: first_dead_op
SELECT e.op FROM "app"."__afterword_spool" e WHERE e.aggregate = 'orders' AND e.id >= 1 AND e.id < 9 AND (SELECT x.state FROM "app"."__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead' ORDER BY e.aggregate, e.id LIMIT 1

-- retry store: unblocked_events
WITH barriers AS  (SELECT aggregate, id FROM "app"."__afterword_spool" b WHERE op IN ('truncate', 'purge', 'resync-begin', 'resync-end') AND (SELECT w.state FROM "app"."__afterword_deliveries" w WHERE w.event_id = b.id AND w.sink_id = 5) IN ('waiting', 'dead') AND NOT (op = 'resync-end' AND EXISTS (SELECT 1 FROM "app"."__afterword_spool" e WHERE e.aggregate = b.aggregate AND e.id >= b.place AND e.id < b.id AND (SELECT x.state FROM "app"."__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead'))) SELECT event_id FROM "app"."__afterword_deliveries" d WHERE sink_id = 5 AND due_ms = 9223372036854775807 AND NOT EXISTS (SELECT 1 FROM barriers g WHERE g.id < d.event_id AND g.aggregate = (SELECT aggregate FROM "app"."__afterword_spool" WHERE id = d.event_id)) LIMIT 100

-- retry store: supersedable_by_table
SELECT e.id FROM "app"."__afterword_spool" e WHERE e.aggregate = 'orders' AND e.id < 9 AND (SELECT 1 FROM "app"."__afterword_deliveries" AS t FORCE INDEX (PRIMARY) WHERE t.event_id = e.id AND t.sink_id = 5 AND (t.state = 'dead' AND coalesce(t.uncovered, '') <> '[]' OR t.state = 'waiting' AND t.replayed_ms IS NOT NULL AND coalesce(t.uncovered, '') <> '[]')) IS NOT NULL

-- retry store: delete_obsolete_deliveries
DELETE d FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id IN (1,2) AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = 'log:afterword' UNION ALL SELECT -3265937679168596351 AS sink_id) AND (d.state <> 'waiting' OR d.sink_id NOT IN (5)) AND d.state <> 'dead'

-- retry store: delete_unparked
DELETE t FROM "app"."__afterword_spool" AS t FORCE INDEX (PRIMARY) WHERE t.id IN (1,2) AND (SELECT 1 FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE d.event_id = t.id AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = 'log:afterword' UNION ALL SELECT -3265937679168596351 AS sink_id) LIMIT 1) IS NULL

-- retry store: barriers
SELECT aggregate, id FROM "app"."__afterword_spool" b WHERE op IN ('truncate', 'purge', 'resync-begin', 'resync-end') AND (SELECT w.state FROM "app"."__afterword_deliveries" w WHERE w.event_id = b.id AND w.sink_id = 5) IN ('waiting', 'dead') AND NOT (op = 'resync-end' AND EXISTS (SELECT 1 FROM "app"."__afterword_spool" e WHERE e.aggregate = b.aggregate AND e.id >= b.place AND e.id < b.id AND (SELECT x.state FROM "app"."__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead')) ORDER BY id

-- retry store: backlog
WITH held AS  (SELECT key_hash AS c0 FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms = 9223372036854775807) SELECT b.events, (SELECT t.created_at FROM "app"."__afterword_spool" t WHERE t.id = b.oldest), b.oldest, (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = r.event_id AND CAST(JSON_UNQUOTE(JSON_EXTRACT(t.event, '$."tenant"')) AS binary) = CAST('acme' AS binary)) IS NOT NULL), (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND state = 'dead' AND (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = r.event_id AND CAST(JSON_UNQUOTE(JSON_EXTRACT(t.event, '$."tenant"')) AS binary) = CAST('acme' AS binary)) IS NOT NULL), (SELECT error FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = r.event_id AND CAST(JSON_UNQUOTE(JSON_EXTRACT(t.event, '$."tenant"')) AS binary) = CAST('acme' AS binary)) IS NOT NULL ORDER BY failures DESC LIMIT 1) FROM (SELECT count(*) AS events, min(t.id) AS oldest FROM "app"."__afterword_spool" AS t WHERE 1 = 1 AND NOT (1 = 0) AND (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state = 'waiting') IS NOT NULL AND CAST(JSON_UNQUOTE(JSON_EXTRACT(t.event, '$."tenant"')) AS binary) = CAST('acme' AS binary)) b

-- cascade indexes: insert_index_entries
INSERT INTO "app"."__afterword_cascades" (capture, index_id, row_id, parent, cells) SELECT c0, c1, c2, c3, c4 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.c3 AS c3, j.c4 AS c4, j.n FROM (SELECT c0, c1, c2, c3, c4, n FROM JSON_TABLE('[{"c0":"-3265937679168596351","c1":"1","c2":"a","c3":"3","c4":"[]"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c2', c3 bigint PATH '$.c3', c4 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c4')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE capture = capture

-- cascade indexes: delete_index_entries
DELETE FROM "app"."__afterword_cascades" WHERE capture = -3265937679168596351 AND index_id = 1 AND row_id IN ('a')

-- cascade indexes: indexed_children
SELECT t.row_id, coalesce(t.cells, (SELECT e.cells FROM "app"."__afterword_cascades" e WHERE e.capture = t.capture AND e.index_id = t.index_id AND e.row_id = t.row_id AND e.cells IS NOT NULL)) FROM "app"."__afterword_cascades" AS t FORCE INDEX ("__afterword_cascades_parent") WHERE capture = -3265937679168596351 AND index_id = 1 AND parent = 3 ORDER BY t.row_id LIMIT 100

-- cascade indexes: first_index_entries
SELECT index_id, row_id FROM "app"."__afterword_cascades" t WHERE capture = -3265937679168596351 AND index_id BETWEEN 1 AND 2 ORDER BY capture, index_id, row_id LIMIT 100

-- cascade indexes: delete_index_entries_through
DELETE FROM "app"."__afterword_cascades" WHERE capture = -3265937679168596351 AND index_id = 1 AND row_id <= 'a'

-- rewrites: lock_block
SELECT kept_ms FROM "app"."__afterword_journal" t WHERE capture = 3 AND last_id = 9 AND part = 0 FOR UPDATE

-- rewrites: update_first_part
UPDATE "app"."__afterword_journal" SET events = 'AA' WHERE capture = 3 AND last_id = 9 AND part = 0

-- rewrites: delete_later_parts
DELETE FROM "app"."__afterword_journal" WHERE capture = 3 AND last_id = 9 AND part > 0

-- rewrites: parked_events_after
SELECT id, event FROM "app"."__afterword_spool" t WHERE aggregate = 'orders' AND id > 9 ORDER BY aggregate, id LIMIT 100

-- rewrites: lock_parked_events
SELECT id, event FROM "app"."__afterword_spool" AS t FORCE INDEX (PRIMARY) WHERE t.id IN (1,2) ORDER BY t.id FOR UPDATE

-- rewrites: update_parked_event
UPDATE "app"."__afterword_spool" SET event = '{}' WHERE id = 1

-- rewrites: index_entries_after
SELECT row_id, cells FROM "app"."__afterword_cascades" t WHERE capture = -3265937679168596351 AND index_id = 1 AND row_id > 'a' AND cells IS NOT NULL ORDER BY capture, index_id, row_id LIMIT 100

-- rewrites: update_index_entry
UPDATE "app"."__afterword_cascades" SET cells = 'new' WHERE capture = -3265937679168596351 AND index_id = 1 AND row_id = 'a' AND cells = 'old'

-- log sets: store_sets
INSERT INTO "app"."__afterword_log_sets" (capture, id, commit_lsn, first_event, last_event, row_count, created_us, expires_us, release_us, key_word, key_bits, state, requester, tenant, txid, tags, roles, details) SELECT c0, c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13, c14, c15, c16, c17 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.c3 AS c3, j.c4 AS c4, j.c5 AS c5, j.c6 AS c6, j.c7 AS c7, j.c8 AS c8, j.c9 AS c9, j.c10 AS c10, j.c11 AS c11, j.c12 AS c12, j.c13 AS c13, j.c14 AS c14, j.c15 AS c15, j.c16 AS c16, j.c17 AS c17, j.n FROM (SELECT c0, c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13, c14, c15, c16, c17, n FROM JSON_TABLE('[{"c0":"-3265937679168596351","c1":"0","c2":"0","c3":"0","c4":"0","c5":"0","c6":"0","c7":"0","c11":"","c15":"","c16":"","c17":"{\\"revision\\":0,\\"tables\\":[],\\"rules\\":{\\"undo_roles\\":[]}}"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 bigint PATH '$.c2', c3 bigint PATH '$.c3', c4 bigint PATH '$.c4', c5 bigint PATH '$.c5', c6 bigint PATH '$.c6', c7 bigint PATH '$.c7', c8 bigint PATH '$.c8', c9 bigint PATH '$.c9', c10 bigint PATH '$.c10', c11 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c11', c12 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c12', c13 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c13', c14 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c14', c15 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c15', c16 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c16', c17 longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.c17')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE last_event = VALUES(last_event), row_count = VALUES(row_count), expires_us = VALUES(expires_us), release_us = VALUES(release_us), state = VALUES(state), tags = VALUES(tags), roles = VALUES(roles), details = VALUES(details)

-- log sets: settle_sets
UPDATE "app"."__afterword_log_sets" SET state = 'undone', release_us = NULL, settled_us = 1000 * CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) WHERE capture = -3265937679168596351 AND id IN (1,2)

-- log sets: find_sets
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "app"."__afterword_log_sets" t WHERE capture = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND (requester = 'ann' OR tags LIKE '%<0b4cf541687a1148>%')) AND tags LIKE '%<0b4cf541687a1148>%' AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= 9 THEN 'released' ELSE state END = 'held' AND id IN (SELECT owner FROM (SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE kind = -3265937679168596352 AND word IN (0) UNION ALL SELECT key_word, id, key_bits FROM "app"."__afterword_log_sets" WHERE key_word IN (0) AND capture + 0 = -3265937679168596351) w WHERE bits & 2 <> 0) ORDER BY id + 0 DESC LIMIT 20 OFFSET 0

-- log sets: find_sets
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "app"."__afterword_log_sets" t WHERE capture + 0 = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND (requester = 'ann' OR tags LIKE '%<0b4cf541687a1148>%')) AND row_count >= 100 AND row_count > 1 AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= 9 THEN 'released' ELSE state END = 'held' ORDER BY id + 0 DESC LIMIT 20 OFFSET 0

-- log sets: count_sets
SELECT count(*) FROM "app"."__afterword_log_sets" t WHERE capture = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND (requester = 'ann' OR tags LIKE '%<0b4cf541687a1148>%')) AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= 9 THEN 'released' ELSE state END = 'held'

-- log sets: set_of_commit
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "app"."__afterword_log_sets" WHERE commit_lsn = 9 AND created_us = 1 AND capture + 0 = -3265937679168596351

-- log sets: due_for_release
SELECT id FROM "app"."__afterword_log_sets" WHERE release_us <= 9 AND capture + 0 = -3265937679168596351 ORDER BY release_us LIMIT 100

-- log sets: held_log_totals
SELECT (SELECT CAST(sum(events) AS signed) FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 AND outcome IS NULL), count(*), min(created_us) FROM "app"."__afterword_log_sets" WHERE release_us = 9223372036854775807 AND capture + 0 = -3265937679168596351

-- log sets: scan_sets
SELECT id, created_us, release_us IS NULL AND coalesce(settled_us, expires_us) < 9 AND (SELECT 1 FROM "app"."__afterword_holds" h WHERE h.set_id = t.id LIMIT 1) IS NULL FROM "app"."__afterword_log_sets" t WHERE capture = -3265937679168596351 AND id >= 1 ORDER BY capture, id LIMIT 100

-- log sets: first_needed_events
SELECT min(first_event), (SELECT min(id) FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351) FROM (SELECT first_event FROM "app"."__afterword_log_sets" WHERE capture = -3265937679168596351 ORDER BY capture, id LIMIT 100) s

-- holds: store_holds
INSERT INTO "app"."__afterword_holds" (capture, id, set_id, events, outcome) SELECT c0, c1, c2, c3, c4 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.c3 AS c3, j.c4 AS c4, j.n FROM (SELECT c0, c1, c2, c3, c4, n FROM JSON_TABLE('[{"c0":"-3265937679168596351","c1":"1","c2":"2","c3":"3"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 bigint PATH '$.c2', c3 bigint PATH '$.c3', c4 bigint PATH '$.c4')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE outcome = VALUES(outcome)

-- holds: count_queued
UPDATE "app"."__afterword_holds" SET events = events + 2 WHERE capture = -3265937679168596351 AND id = 1

-- holds: end_holds
UPDATE "app"."__afterword_holds" SET outcome = 1 WHERE set_id IN (1,2) AND capture + 0 = -3265937679168596351 AND outcome + 0 IS NULL

-- holds: any_hold
SELECT id FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 LIMIT 1

-- holds: ended_holds
SELECT id, set_id, outcome FROM "app"."__afterword_holds" WHERE outcome IS NOT NULL AND capture + 0 = -3265937679168596351 ORDER BY id + 0 LIMIT 100

-- holds: lasting_holds
SELECT id, set_id, outcome FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 AND id IN (1,2) AND outcome + 0 IS NULL

-- holds: delete_by_id
DELETE FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 AND id IN (1,2)

-- bitmaps: add_bits
INSERT INTO "app"."__afterword_bitmaps" (kind, word, owner, bits) SELECT c0, c1, c2, c3 FROM (SELECT j.c0 AS c0, j.c1 AS c1, j.c2 AS c2, j.c3 AS c3, j.n FROM (SELECT c0, c1, c2, c3, n FROM JSON_TABLE('[{"c0":"-3265937679168596350","c1":"1","c2":"2","c3":"3"}]', '$[*]' COLUMNS (n FOR ORDINALITY, c0 bigint PATH '$.c0', c1 bigint PATH '$.c1', c2 bigint PATH '$.c2', c3 bigint PATH '$.c3')) u WHERE 1 = 1) j WHERE 1 = 1) m WHERE 1 = 1 ON DUPLICATE KEY UPDATE bits = "app"."__afterword_bitmaps".bits | VALUES(bits)

-- bitmaps: bitmap_words
SELECT word, owner, bits FROM (SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE kind = -3265937679168596350 AND word IN (1,2)) w WHERE owner + 0 BETWEEN 1 AND 9

-- bitmaps: bitmap_words
SELECT word, owner, bits FROM (SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE kind = -3265937679168596352 AND word IN (1,2) UNION ALL SELECT key_word, id, key_bits FROM "app"."__afterword_log_sets" WHERE key_word IN (1,2) AND capture + 0 = -3265937679168596351) w WHERE owner + 0 BETWEEN 1 AND 9

-- bitmaps: queued_words
SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE owner IN (1,2) AND kind + 0 = -3265937679168596350 AND word >= 1 ORDER BY word LIMIT 100

-- bitmaps: delete_bitmaps
DELETE FROM "app"."__afterword_bitmaps" WHERE owner IN (1,2) AND kind + 0 IN (-3265937679168596350, -3265937679168596349)

-- bitmaps: delete_bitmaps_between
DELETE FROM "app"."__afterword_bitmaps" WHERE owner BETWEEN 1 AND 9 AND kind + 0 IN (-3265937679168596348, -3265937679168596345)

-- marks: insert_mark
INSERT INTO "app"."__afterword_marks" (capture, id, token_hash, created_ms, purpose) VALUES (-3265937679168596351, 1, -6336552689897750320, CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed), '{}')

-- marks: update_mark
UPDATE "app"."__afterword_marks" SET purpose = '{}' WHERE capture = -3265937679168596351 AND id = 1

-- marks: mark
SELECT id, token_hash, purpose, commit_lsn, event_id, is_applied FROM "app"."__afterword_marks" WHERE capture = -3265937679168596351 AND id = 1

-- marks: unsettled_undos
SELECT id, token_hash, purpose, commit_lsn, event_id, is_applied FROM "app"."__afterword_marks" WHERE capture = -3265937679168596351 AND id >= 72057594037927936 AND NOT (is_settled)

-- marks: record_mark_read
UPDATE "app"."__afterword_marks" SET commit_lsn = 9, event_id = 2 WHERE capture = -3265937679168596351 AND id = 1 AND commit_lsn IS NULL

-- marks: set_mark_flag
UPDATE "app"."__afterword_marks" SET is_applied = TRUE WHERE capture = -3265937679168596351 AND id = 1 AND NOT (is_applied)

-- marks: prunable_marks
SELECT id FROM "app"."__afterword_marks" WHERE capture = -3265937679168596351 AND (commit_lsn < 9 OR created_ms < 1) AND (id < 72057594037927936 OR is_settled AND coalesce(event_id, 0) <= 2) ORDER BY capture, id LIMIT 100

-- marks: delete_restored_blocks
DELETE FROM "app"."__afterword_journal" WHERE capture = 3265937679168596350 AND last_id BETWEEN 1 AND 9

-- retention: scan
SELECT t.id, (NOT t.dead AND t.dispatched_at < '1970-01-01 00:00:00.000000' OR NOT t.dead AND t.state = 'suppressed' AND t.created_at < '1970-01-01 00:00:00.000000') AND (SELECT 1 FROM "app"."change_sets" s WHERE s.id = t.change_set_id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected') IS NULL, t.created_at < '1970-01-01 00:00:00.000000' FROM "app"."__outbox" t WHERE t.id >= 1 ORDER BY t.id LIMIT 100

-- retention: lock_expired
SELECT t.id FROM "app"."__outbox" t FORCE INDEX (PRIMARY) WHERE t.id IN (1,2) AND (NOT t.dead AND t.dispatched_at < '1970-01-01 00:00:00.000000' OR NOT t.dead AND t.state = 'suppressed' AND t.created_at < '1970-01-01 00:00:00.000000') AND (SELECT 1 FROM "app"."change_sets" s WHERE s.id = t.change_set_id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected') IS NULL ORDER BY t.id FOR UPDATE

-- retention: delete_expired
DELETE d FROM "app"."__outbox" AS d FORCE INDEX (PRIMARY) WHERE id IN (1,2)

-- retention: delete_expired
DELETE d FROM "app"."__afterword_deliveries" AS d FORCE INDEX (PRIMARY) WHERE event_id IN (1,2) AND state = 'accepted' AND d.sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = '__outbox' UNION ALL SELECT -4450840375673487157 AS sink_id)

-- retention: delete_expired
DELETE d FROM "app"."__afterword_claims" AS d FORCE INDEX (PRIMARY) WHERE event_id IN (1,2) AND (SELECT 1 FROM "app"."__outbox" t FORCE INDEX (PRIMARY) WHERE t.id = d.event_id) IS NULL AND (SELECT 1 FROM "app"."__outbox" t FORCE INDEX (PRIMARY) WHERE t.id = d.compensated_by) IS NULL

-- retention: delete_expired
DELETE d FROM "app"."__afterword_claims" AS d WHERE compensated_by IN (1,2) AND (SELECT 1 FROM "app"."__outbox" t FORCE INDEX (PRIMARY) WHERE t.id = d.event_id) IS NULL AND (SELECT 1 FROM "app"."__outbox" t FORCE INDEX (PRIMARY) WHERE t.id = d.compensated_by) IS NULL

-- retention: scan
SELECT t.id, NOT (t.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = t.id), '') <> 'force-rejected') AND coalesce(CASE WHEN t.state = 'undone' THEN t.reversed_at END, (SELECT decided_at FROM "app"."__afterword_terms" WHERE change_set_id = t.id), t.undo_window_expires_at) < '1970-01-01 00:00:00.000000' AND (t.reversed_at IS NULL OR (SELECT 1 FROM "app"."change_sets" s WHERE s.id + 0 < t.id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected' LIMIT 1) IS NULL) AND (SELECT 1 FROM "app"."__outbox" e WHERE e.change_set_id = t.id LIMIT 1) IS NULL, t.created_at < '1970-01-01 00:00:00.000000' FROM "app"."change_sets" t WHERE t.id >= 1 ORDER BY t.id LIMIT 100

-- retention: lock_expired
SELECT t.id FROM "app"."change_sets" t FORCE INDEX (PRIMARY) WHERE t.id IN (1,2) AND NOT (t.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = t.id), '') <> 'force-rejected') AND coalesce(CASE WHEN t.state = 'undone' THEN t.reversed_at END, (SELECT decided_at FROM "app"."__afterword_terms" WHERE change_set_id = t.id), t.undo_window_expires_at) < '1970-01-01 00:00:00.000000' AND (t.reversed_at IS NULL OR (SELECT 1 FROM "app"."change_sets" s WHERE s.id + 0 < t.id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected' LIMIT 1) IS NULL) AND (SELECT 1 FROM "app"."__outbox" e WHERE e.change_set_id = t.id LIMIT 1) IS NULL ORDER BY t.id FOR UPDATE

-- retention: delete_expired
DELETE FROM "app"."__afterword_reversals" WHERE delta_id IN (SELECT id FROM "app"."change_set_deltas" WHERE change_set_id IN (1,2))

-- retention: delete_expired
DELETE d FROM "app"."change_set_deltas" AS d WHERE change_set_id IN (1,2)

-- retention: delete_expired
DELETE d FROM "app"."__afterword_terms" AS d WHERE change_set_id IN (1,2)

-- retention: delete_expired
DELETE d FROM "app"."change_sets" AS d FORCE INDEX (PRIMARY) WHERE id IN (1,2)

-- store: format_version
SELECT max(version) FROM "app"."__afterword_format"

-- store: started_relays
SELECT name FROM "app"."__afterword_relays"

-- store: count_live_leases_by_source
SELECT s.outbox, count(l.lease_id) FROM "app"."__afterword_sinks" s LEFT JOIN "app"."__afterword_leases" l ON l.sink_id = s.sink_id AND l.expires_ms > CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) WHERE s.deployment = '' GROUP BY s.outbox

-- store: any_undelivered_event
SELECT 1 FROM "app"."__outbox" t WHERE t.dispatched_at IS NULL AND coalesce(t.state, '') <> 'suppressed' LIMIT 1

-- store: delete_stalls
DELETE FROM stalls WHERE instance_id = 7 OR expires_ms <= CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)

-- store: insert_stalls
INSERT INTO stalls (instance_id, deployment, stalls, expires_ms) VALUES (7, '', '[]', CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) + 10000)

-- store: live_stalls
SELECT stalls FROM stalls WHERE deployment = '' AND expires_ms > CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) ORDER BY instance_id

-- index lease: insert_if_missing
INSERT INTO index_leases (index_id, version, instance_id, expires_ms, definition, generation) VALUES (5, 0, 0, 0, 0, 0) ON DUPLICATE KEY UPDATE index_id = index_id

-- index lease: generation
SELECT generation FROM index_leases WHERE index_id = 5 AND definition = 6

-- index lease: set_definition
UPDATE index_leases SET generation = generation + CASE WHEN definition = 6 THEN 0 ELSE 1 END, definition = 6 WHERE index_id = 5

-- index lease: acquire
UPDATE index_leases SET version = CASE WHEN version < (CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)) * 1000 THEN (CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)) * 1000 ELSE version + 1 END, instance_id = 7, expires_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) + 10000, generation = generation + CASE WHEN definition = 6 THEN 0 ELSE 1 END, definition = 6 WHERE index_id = 5 AND (expires_ms <= CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) OR instance_id IN (8))

-- index lease: current
SELECT version, instance_id FROM index_leases WHERE index_id = 5

-- index lease: renew
UPDATE index_leases SET expires_ms = CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed) + 10000 WHERE index_id = 5 AND version = 9

-- index lease: release
UPDATE index_leases SET expires_ms = 0 WHERE index_id = 5 AND version = 9

