-- read: max_id
SELECT t.id FROM "app"."__outbox" t WHERE t.id IS NOT NULL ORDER BY t.id DESC LIMIT 1

-- read: unread_from
SELECT t."id", (t."aggregate")::text, (t."op")::text, (t."payload")::text, (t."tenant")::text, (t."created_at")::timestamptz, (t."afterword_details")::text, t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "app"."__outbox" AS t WHERE t.id >= $1 AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (SELECT 1 FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = t.id AND (d.sink_id + 0 IN (5) OR d.sink_id + 0 = -4450840375673487157 AND d.finished LIKE '1%') LIMIT 1) IS NULL ORDER BY t.id LIMIT $2

-- read: unread_in_gaps
SELECT t."id", (t."aggregate")::text, (t."op")::text, (t."payload")::text, (t."tenant")::text, (t."created_at")::timestamptz, (t."afterword_details")::text, t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, n FROM unnest($3, $4) WITH ORDINALITY AS u(c0, c1, n)) g CROSS JOIN LATERAL (SELECT * FROM "app"."__outbox" AS t WHERE t.id BETWEEN g.c0 AND g.c1 AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (SELECT coalesce(sum(CASE WHEN d.sink_id = -4450840375673487157 THEN 2 ELSE 1 END), 0) FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = t.id AND (d.sink_id + 0 IN (5, 6) OR d.sink_id + 0 = -4450840375673487157 AND d.finished LIKE '1_1%')) < 2 AND t.id NOT IN (SELECT c0 FROM (SELECT c0::int8 AS c0, n FROM unnest($1) WITH ORDINALITY AS u(c0, n)) x) ORDER BY t.id LIMIT $2) t ORDER BY t.id LIMIT $2

-- read: pending_rows
SELECT t."id", (t."aggregate")::text, (t."op")::text, (t."payload")::text, (t."tenant")::text, (t."created_at")::timestamptz, (t."afterword_details")::text, t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "app"."__outbox" AS t WHERE t.id = ANY($1) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' ORDER BY t.id

-- read: delivery_rows
SELECT d.event_id, d.sink_id, d.state, d.attempts, d.finished FROM "app"."__afterword_deliveries" AS d WHERE d.event_id BETWEEN $1 AND $2 AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $3::text UNION ALL SELECT -4450840375673487157 AS sink_id))

-- read: delivery_rows
SELECT d.event_id, d.sink_id, d.state, d.attempts, d.finished FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = ANY($1) AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $2::text UNION ALL SELECT -4450840375673487157 AS sink_id))

-- read: claims_by
SELECT event_id, sinks FROM "app"."__afterword_claims" WHERE event_id = ANY($1) AND event_id IS NOT NULL

-- read: store_claims
INSERT INTO "app"."__afterword_claims" (event_id, sinks) SELECT c0, c1 FROM (SELECT c0::int8 AS c0, c1::text AS c1, n FROM unnest($1, $2) WITH ORDINALITY AS u(c0, c1, n)) m WHERE 1 = 1 ON CONFLICT (event_id) DO UPDATE SET sinks = excluded.sinks

-- record: lock_events
SELECT t.id, dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' FROM "app"."__outbox" AS t WHERE t.id = ANY($1) ORDER BY t.id FOR NO KEY UPDATE OF t

-- record: store_deliveries
INSERT INTO "app"."__afterword_deliveries" (sink_id, tracked, event_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error) SELECT $9, TRUE, c0, c1, c2, c3, c4, c5, c6, c7 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::int8 AS c2, c3::int8 AS c3, c4::int8 AS c4, c5::int8 AS c5, c6::text AS c6, c7::text AS c7, n FROM unnest($1, $2, $3, $4, $5, $6, $7, $8) WITH ORDINALITY AS u(c0, c1, c2, c3, c4, c5, c6, c7, n)) m WHERE 1 = 1 ON CONFLICT (event_id, sink_id) DO UPDATE SET key_hash = excluded.key_hash, attempts = excluded.attempts, failures = excluded.failures, backoff_ms = excluded.backoff_ms, due_ms = excluded.due_ms, state = excluded.state, error = excluded.error

-- record: store_summaries
INSERT INTO "app"."__afterword_deliveries" (event_id, sink_id, key_hash, state, finished) SELECT c0, -4450840375673487157, 0, 'accepted', c1 FROM (SELECT c0::int8 AS c0, c1::text AS c1, n FROM unnest($1, $2) WITH ORDINALITY AS u(c0, c1, n)) m WHERE 1 = 1 ON CONFLICT (event_id, sink_id) DO UPDATE SET finished = excluded.finished

-- record: mark_dispatched
UPDATE "app"."__outbox" AS t SET dispatched_at = now() WHERE t.id = ANY($1) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed'

-- record: mark_dead
UPDATE "app"."__outbox" AS t SET dead = TRUE WHERE t.id = ANY($1) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed'

-- record: raise_attempts
UPDATE "app"."__outbox" AS t SET attempts = (SELECT max(d.attempts) FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = t.id AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $2::text UNION ALL SELECT -4450840375673487157 AS sink_id))) WHERE t.id = ANY($1) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.attempts < (SELECT max(d.attempts) FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = t.id AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $2::text UNION ALL SELECT -4450840375673487157 AS sink_id)))

-- record: delete_obsolete_deliveries
DELETE FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = ANY($1) AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $2::text UNION ALL SELECT -4450840375673487157 AS sink_id)) AND (d.state <> 'waiting' OR d.sink_id NOT IN (5)) AND (SELECT 1 FROM "app"."__outbox" AS t WHERE t.id = d.event_id AND (t.dead OR dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed')) IS NULL

-- record: recorded_events_after
SELECT event_id FROM "app"."__afterword_deliveries" d WHERE event_id > $1 AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $2::text UNION ALL SELECT -4450840375673487157 AS sink_id)) ORDER BY event_id LIMIT 4096

-- parking: parked_keys
SELECT k.c0, k.c1 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::int8 AS c2, n FROM unnest($1, $2, $3) WITH ORDINALITY AS u(c0, c1, c2, n)) k WHERE (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c1 AND k.c1 AND t.sink_id BETWEEN k.c0 AND k.c0 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) IS NOT NULL OR k.c2 = 1 AND (SELECT 1 FROM "app"."__afterword_deliveries" AS b WHERE b.key_hash BETWEEN k.c1 AND k.c1 AND b.sink_id BETWEEN k.c0 AND k.c0 AND b.state = 'dead' AND b.event_id + 0 < 9223372036854775807 ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL

-- parking: check_sinks
SELECT s.sink_id, coalesce((SELECT d.due_ms FROM "app"."__afterword_deliveries" d WHERE d.sink_id = s.sink_id AND d.due_ms IS NOT NULL ORDER BY d.due_ms LIMIT 1), CASE WHEN s.dead_blocks THEN CASE WHEN (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id = s.sink_id AND d.state = 'dead' LIMIT 1) IS NOT NULL THEN 9223372036854775807 END END), s.retried_ms, s.paused_ms FROM "app"."__afterword_sinks" s WHERE s.outbox = $1::text

-- parking: due_queue_heads
SELECT k.event_id, k.key_hash, k.attempts, k.failures, k.backoff_ms, k.replayed_ms, k.due_ms FROM "app"."__afterword_deliveries" AS k WHERE sink_id = 5 AND due_ms BETWEEN $1 AND $2 AND substring($3::text, CAST(key_hash & 63 AS integer) + 1, 1) = '1' AND key_hash NOT IN (SELECT c0 FROM (SELECT c0::int8 AS c0, n FROM unnest($4) WITH ORDINALITY AS u(c0, n)) x) AND event_id + 0 = (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.key_hash AND k.key_hash AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) AND NOT ((SELECT 1 FROM "app"."__afterword_deliveries" AS b WHERE b.key_hash BETWEEN k.key_hash AND k.key_hash AND b.sink_id BETWEEN 5 AND 5 AND b.state = 'dead' AND b.event_id + 0 < k.event_id ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL) ORDER BY due_ms, event_id LIMIT $5

-- parking: queue_ends
SELECT k.c0, coalesce((SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c0 AND k.c0 AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET $1), 9223372036854775807) FROM (SELECT c0::int8 AS c0, n FROM unnest($2) WITH ORDINALITY AS u(c0, n)) k

-- parking: queues
SELECT t.event_id, t.key_hash, t.attempts, t.failures, t.backoff_ms, t.replayed_ms, t.due_ms FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, n FROM unnest($1, $2) WITH ORDINALITY AS u(c0, c1, n)) g CROSS JOIN LATERAL (SELECT * FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id <= g.c1 AND t.state = 'waiting' AND NOT ((SELECT 1 FROM "app"."__afterword_deliveries" AS b WHERE b.key_hash BETWEEN t.key_hash AND t.key_hash AND b.sink_id BETWEEN 5 AND 5 AND b.state = 'dead' AND b.event_id + 0 < t.event_id ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL) OFFSET 0) t

-- parking: queue_ends_behind_replays
SELECT k.c0, coalesce((SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c0 AND k.c0 AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' AND (t.replayed_ms IS NULL OR t.failures > 0) ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET $1), 9223372036854775807) FROM (SELECT c0::int8 AS c0, n FROM unnest($2) WITH ORDINALITY AS u(c0, n)) k

-- parking: queues_behind_replays
SELECT t.event_id, t.key_hash, t.attempts, t.failures, t.backoff_ms, t.replayed_ms, t.due_ms FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, n FROM unnest($1, $2) WITH ORDINALITY AS u(c0, c1, n)) g CROSS JOIN LATERAL (SELECT * FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id <= g.c1 AND t.state = 'waiting' AND (t.replayed_ms IS NULL OR t.failures > 0) OFFSET 0) t

-- parking: next_due_time
SELECT due_ms FROM "app"."__afterword_deliveries" WHERE sink_id = 5 AND due_ms > $1 ORDER BY due_ms LIMIT 1

-- parking: make_queue_heads_due
UPDATE "app"."__afterword_deliveries" AS d SET due_ms = 0 WHERE event_id = ANY(ARRAY(SELECT (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c0 AND k.c0 AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) FROM (SELECT c0::int8 AS c0, n FROM unnest($1) WITH ORDINALITY AS u(c0, n)) k WHERE NOT ((SELECT 1 FROM "app"."__afterword_deliveries" AS b WHERE b.key_hash BETWEEN k.c0 AND k.c0 AND b.sink_id BETWEEN 5 AND 5 AND b.state = 'dead' AND b.event_id + 0 < (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c0 AND k.c0 AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL))) AND sink_id = 5 AND due_ms IS NULL

-- parking: make_queue_heads_due
UPDATE "app"."__afterword_deliveries" AS d SET due_ms = 0 WHERE event_id = ANY(ARRAY(SELECT (SELECT t.event_id FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c0 AND k.c0 AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) FROM (SELECT DISTINCT key_hash AS c0 FROM "app"."__afterword_deliveries" WHERE sink_id = 5 AND state = 'waiting') k WHERE NOT (1 = 0))) AND sink_id = 5 AND due_ms IS NULL

-- parking: recheck_holds
UPDATE "app"."__afterword_deliveries" AS d SET due_ms = 0 WHERE d.event_id = ANY($1) AND d.due_ms + 0 = 9223372036854775807 AND (SELECT 1 FROM "app"."__outbox" AS t WHERE t.id = d.event_id AND t.state = 'pending_hold') IS NULL

-- supersessions: keys_with_dead_letters
SELECT t.key_hash FROM "app"."__afterword_deliveries" AS t WHERE t.state = 'dead' AND t.sink_id + 0 = 5 LIMIT 100

-- supersessions: keys_with_dead_letters
SELECT t.key_hash FROM "app"."__afterword_deliveries" AS t WHERE t.sink_id = 5 AND t.due_ms IS NOT NULL AND t.replayed_ms IS NOT NULL LIMIT 100

-- supersessions: supersedable_by_key
SELECT t.event_id, t.key_hash, t.uncovered FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, n FROM unnest($1, $2) WITH ORDINALITY AS u(c0, c1, n)) g CROSS JOIN LATERAL (SELECT * FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id < g.c1 AND t.state = 'dead' AND coalesce(t.uncovered, '') <> '[]' OFFSET 0) t

-- supersessions: supersedable_by_key
SELECT t.event_id, t.key_hash, t.uncovered FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, n FROM unnest($1, $2) WITH ORDINALITY AS u(c0, c1, n)) g CROSS JOIN LATERAL (SELECT * FROM "app"."__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id < g.c1 AND t.state = 'waiting' AND t.replayed_ms IS NOT NULL AND coalesce(t.uncovered, '') <> '[]' OFFSET 0) t

-- supersessions: supersede_all_dead_letters
UPDATE "app"."__afterword_deliveries" AS d SET uncovered = '[]' WHERE (d.state = 'dead' AND coalesce(d.uncovered, '') <> '[]' OR d.state = 'waiting' AND d.replayed_ms IS NOT NULL AND coalesce(d.uncovered, '') <> '[]') AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $1::text UNION ALL SELECT -4450840375673487157 AS sink_id))

-- supersessions: store_uncovered
UPDATE "app"."__afterword_deliveries" AS d SET uncovered = $1::text WHERE d.event_id = ANY($2) AND d.sink_id + 0 = 5

-- supersessions: later_events
SELECT event_id, uncovered, tracked, replays_whole FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = ANY($1) AND d.sink_id + 0 = 5

-- sinks: registered_sinks
SELECT sink_id, deployment, name, state = 'active', dead_blocks, reads_rows, slot, added_ms, first_id, paused_ms, paused_by, stopped FROM "app"."__afterword_sinks" AS t WHERE t.outbox = $1::text ORDER BY deployment, name

-- sinks: sink_presence
SELECT sink_id, deployment, t.state = 'active' AND NOT EXISTS (SELECT 1 FROM "app"."__afterword_leases" l WHERE l.sink_id = t.sink_id AND l.expires_ms > (extract(epoch FROM clock_timestamp()) * 1000)::int8), ((extract(epoch FROM clock_timestamp()) * 1000)::int8) - unserved_ms FROM "app"."__afterword_sinks" AS t WHERE t.outbox = $1::text AND t.state = 'active'

-- sinks: lock_sinks
SELECT sink_id, paused_ms FROM "app"."__afterword_sinks" t WHERE outbox = $1::text ORDER BY sink_id FOR NO KEY UPDATE OF t

-- sinks: lock_active_sinks
SELECT sink_id, paused_ms FROM "app"."__afterword_sinks" t WHERE sink_id = ANY($1) AND state = 'active' ORDER BY sink_id FOR NO KEY UPDATE OF t

-- sinks: register_sink
INSERT INTO "app"."__afterword_sinks" (sink_id, outbox, deployment, name, state, dead_blocks, reads_rows) VALUES (5, $1::text, $2::text, $3::text, 'active', TRUE, FALSE) ON CONFLICT (sink_id) DO UPDATE SET state = 'active', dead_blocks = TRUE, reads_rows = FALSE

-- sinks: mark_added
UPDATE "app"."__afterword_sinks" SET added_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8, first_id = NULL WHERE sink_id = 5

-- sinks: assign_slot
UPDATE "app"."__afterword_sinks" SET slot = 0, first_id = 1 WHERE sink_id = 5

-- sinks: announcements
SELECT subscription FROM "app"."__afterword_sinks" WHERE sink_id = 5

-- sinks: mark_unserved
UPDATE "app"."__afterword_sinks" SET unserved_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8 WHERE sink_id = ANY($1) AND unserved_ms IS NULL

-- sinks: store_announcement
UPDATE "app"."__afterword_sinks" SET emitting = $1::text, announced_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8 WHERE outbox = $2::text AND deployment = $3::text

-- sinks: mark_retiring
UPDATE "app"."__afterword_sinks" AS t SET state = 'retiring', paused_ms = NULL, paused_by = NULL, stopped = FALSE WHERE sink_id = 5 AND t.state = 'active' AND NOT EXISTS (SELECT 1 FROM "app"."__afterword_leases" l WHERE l.sink_id = t.sink_id AND l.expires_ms > (extract(epoch FROM clock_timestamp()) * 1000)::int8)

-- sinks: mark_retired
UPDATE "app"."__afterword_sinks" SET state = 'retired' WHERE state = 'retiring' AND sink_id = ANY($1)

-- sinks: retiring_or_removable_sinks
SELECT sink_id FROM "app"."__afterword_sinks" AS t WHERE t.outbox = $1::text AND (t.state = 'retiring' OR CASE WHEN t.state = 'retired' AND (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id AND d.state = 'dead' LIMIT 1) IS NULL THEN (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id OR d.sink_id + 0 = -4450840375673487157 AND substring(d.finished, CAST(t.slot AS integer) + 1, 1) = '1' LIMIT 1) ELSE 1 END IS NULL)

-- sinks: delete_removable_sinks
DELETE FROM "app"."__afterword_sinks" AS t WHERE CASE WHEN t.state = 'retired' AND (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id AND d.state = 'dead' LIMIT 1) IS NULL THEN (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id OR d.sink_id + 0 = -4450840375673487157 AND substring(d.finished, CAST(t.slot AS integer) + 1, 1) = '1' LIMIT 1) ELSE 1 END IS NULL AND sink_id = ANY($1)

-- leases: subscribers
SELECT l.lease_id, l.instance_id, l.shards, l.expires_ms - ((extract(epoch FROM clock_timestamp()) * 1000)::int8), ((extract(epoch FROM clock_timestamp()) * 1000)::int8) - s.announced_ms, s.sink_id, l.leaving, l.subscription, s.subscription, s.emitting, s.paused_ms FROM "app"."__afterword_sinks" s LEFT JOIN "app"."__afterword_leases" l ON l.sink_id = s.sink_id WHERE s.sink_id = ANY($1)

-- leases: live_leases
SELECT sink_id, instance_id, shards, instance FROM "app"."__afterword_leases" WHERE expires_ms > (extract(epoch FROM clock_timestamp()) * 1000)::int8 AND sink_id IN (SELECT sink_id FROM "app"."__afterword_sinks" AS t WHERE t.outbox = $1::text) ORDER BY instance, instance_id

-- leases: leased_shards
SELECT sink_id, lease_id, shards FROM "app"."__afterword_leases" WHERE sink_id = ANY($1)

-- leases: lock_leases
SELECT sink_id, lease_id FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, n FROM unnest($1, $2) WITH ORDINALITY AS u(c0, c1, n)) k CROSS JOIN "app"."__afterword_leases" t WHERE t.sink_id = k.c0 AND t.lease_id = k.c1 ORDER BY sink_id, lease_id FOR KEY SHARE OF t

-- leases: store_leases
INSERT INTO "app"."__afterword_leases" (sink_id, lease_id, shards, leaving, subscription, instance_id, instance, expires_ms) SELECT c0, c1, c2, c3 = 1, c4, $6, $7::text, (extract(epoch FROM clock_timestamp()) * 1000)::int8 + 10000 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::int8 AS c2, c3::int8 AS c3, c4::text AS c4, n FROM unnest($1, $2, $3, $4, $5) WITH ORDINALITY AS u(c0, c1, c2, c3, c4, n)) m WHERE 1 = 1 ON CONFLICT (sink_id, lease_id) DO UPDATE SET shards = excluded.shards, leaving = excluded.leaving, expires_ms = excluded.expires_ms

-- leases: lock_all_leases
SELECT sink_id, lease_id FROM "app"."__afterword_leases" t WHERE sink_id IN (SELECT sink_id FROM "app"."__afterword_sinks" s WHERE s.outbox = $1::text) ORDER BY sink_id, lease_id FOR UPDATE OF t

-- leases: evict_leases
DELETE FROM "app"."__afterword_leases" WHERE sink_id = ANY($1) AND lease_id NOT IN (SELECT c0 FROM (SELECT c0::int8 AS c0, n FROM unnest($2) WITH ORDINALITY AS u(c0, n)) x) AND (expires_ms <= (extract(epoch FROM clock_timestamp()) * 1000)::int8 OR instance_id = ANY($3))

-- leases: delete_leases
DELETE FROM "app"."__afterword_leases" WHERE sink_id = ANY($1) AND lease_id = ANY($2)

-- leases: delete_leases_of_sink
DELETE FROM "app"."__afterword_leases" WHERE sink_id = 5

-- controls: pause_sink
UPDATE "app"."__afterword_sinks" SET paused_ms = coalesce(paused_ms, (extract(epoch FROM clock_timestamp()) * 1000)::int8), paused_by = $1::text WHERE sink_id = 5

-- controls: pause_running_sink
UPDATE "app"."__afterword_sinks" SET paused_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8, paused_by = $1::text WHERE sink_id = 5 AND paused_ms IS NULL

-- controls: resume_sink
UPDATE "app"."__afterword_sinks" SET paused_ms = NULL, paused_by = NULL, stopped = FALSE WHERE sink_id = 5 AND paused_by = $1::text

-- controls: confirm_pause
UPDATE "app"."__afterword_sinks" SET stopped = TRUE WHERE sink_id = 5 AND paused_ms = $1

-- controls: mark_retried
UPDATE "app"."__afterword_sinks" SET retried_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8 WHERE sink_id = 5

-- controls: backing_off
SELECT event_id FROM "app"."__afterword_deliveries" AS d WHERE event_id > $1 AND sink_id + 0 = 5 AND due_ms + 0 > $2 AND due_ms + 0 < 9223372036854775807 AND failures > 0 ORDER BY event_id LIMIT 4096

-- controls: skip_backoff
UPDATE "app"."__afterword_deliveries" AS d SET backoff_ms = CASE WHEN backoff_ms > due_ms - $1 THEN backoff_ms - (due_ms - $1) ELSE 0 END, due_ms = 1 WHERE event_id = ANY($2) AND sink_id + 0 = 5 AND due_ms + 0 > $1 AND due_ms + 0 < 9223372036854775807

-- controls: extend_reservation
UPDATE "app"."__afterword_sinks" SET reserved_us = CASE WHEN reserved_us - ((extract(epoch FROM clock_timestamp()) * 1000)::int8) * 1000 BETWEEN 0 AND $2 THEN reserved_us ELSE ((extract(epoch FROM clock_timestamp()) * 1000)::int8) * 1000 END + $1 WHERE sink_id = 5

-- controls: reserved_for
SELECT reserved_us - ((extract(epoch FROM clock_timestamp()) * 1000)::int8) * 1000 FROM "app"."__afterword_sinks" WHERE sink_id = 5

-- dispositions: insert_dispositions
INSERT INTO "app"."__afterword_dispositions" (capture, bucket, recorded_ms, nonce, discarded_by, entries) SELECT -4450840375673487157, c0, (extract(epoch FROM clock_timestamp()) * 1000)::int8, $1, $2::text, c1 FROM (SELECT c0::int8 AS c0, c1::text AS c1, n FROM unnest($3, $4) WITH ORDINALITY AS u(c0, c1, n)) m

-- dispositions: dispositions_in
SELECT bucket, recorded_ms, discarded_by, entries FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket = ANY($1) AND discarded_by IS NOT NULL ORDER BY bucket, recorded_ms

-- dispositions: last_discarded_bucket
SELECT bucket FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket >= $1 AND discarded_by IS NOT NULL ORDER BY capture DESC, bucket DESC LIMIT 1

-- dispositions: first_bucket
SELECT bucket FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket >= $1 ORDER BY capture, bucket LIMIT 1

-- dispositions: empty_buckets
SELECT k.c0 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::int8 AS c2, n FROM unnest($1, $2, $3) WITH ORDINALITY AS u(c0, c1, c2, n)) k WHERE (SELECT 1 FROM "app"."__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND p.bucket = k.c0 LIMIT 1) IS NOT NULL AND (SELECT 1 FROM "app"."__outbox" AS t WHERE t.id BETWEEN k.c1 AND k.c2 ORDER BY t.id LIMIT 1) IS NULL

-- dispositions: delete_dispositions
DELETE FROM "app"."__afterword_dispositions" WHERE capture = -4450840375673487157 AND bucket = ANY($1) AND recorded_ms < ((extract(epoch FROM clock_timestamp()) * 1000)::int8) - 10000

-- admin: backlog
WITH held AS MATERIALIZED (SELECT key_hash AS c0 FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms = 9223372036854775807) SELECT b.events, (SELECT (t.created_at)::timestamptz FROM "app"."__outbox" t WHERE t.id = b.oldest), b.oldest, (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = r.event_id AND CAST(t."tenant" AS text) = $1::text) IS NOT NULL), (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND state = 'dead' AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = r.event_id AND CAST(t."tenant" AS text) = $1::text) IS NOT NULL), (SELECT error FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = r.event_id AND CAST(t."tenant" AS text) = $1::text) IS NOT NULL ORDER BY failures DESC LIMIT 1) FROM (SELECT count(*) AS events, min(t.id) AS oldest FROM "app"."__outbox" AS t WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND NOT (coalesce(t.state, '') = 'pending_hold') AND CASE WHEN (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5) IS NULL THEN CASE WHEN (SELECT 1 FROM "app"."__afterword_deliveries" f WHERE f.event_id = t.id AND f.sink_id = -4450840375673487157 AND substring(f.finished, CAST((SELECT slot FROM "app"."__afterword_sinks" WHERE sink_id = 5) AS integer) + 1, 1) = '1') IS NOT NULL THEN 0 ELSE 1 END ELSE (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state = 'waiting' AND d.key_hash NOT IN (SELECT c0 FROM held)) END = 1 AND CAST(t."tenant" AS text) = $1::text) b

-- admin: blocked_by_dead
SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE r.sink_id + 0 = 5 AND r.state = 'waiting' AND (SELECT 1 FROM "app"."__afterword_deliveries" AS b WHERE b.key_hash BETWEEN r.key_hash AND r.key_hash AND b.sink_id BETWEEN 5 AND 5 AND b.state = 'dead' AND b.event_id + 0 < r.event_id ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL

-- admin: held_totals
SELECT b.events, b.sets, (SELECT (t.created_at)::timestamptz FROM "app"."__outbox" t WHERE t.id = b.oldest) FROM (SELECT count(*) AS events, count(DISTINCT m.change_set_id) AS sets, min(CASE WHEN m.change_set_id IS NOT NULL THEN t.id END) AS oldest FROM "app"."__outbox" AS t LEFT JOIN "app"."__afterword_terms" m ON m.change_set_id = t.change_set_id AND m.approver_roles IS NOT NULL WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND coalesce(t.state, '') = 'pending_hold') b

-- admin: dead_groups
SELECT sink_id, coalesce(error, ''), count(*), max(event_id) FROM "app"."__afterword_deliveries" AS r WHERE r.state = 'dead' AND sink_id + 0 IN (SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $1::text) AND event_id + 0 <= $2 GROUP BY sink_id, coalesce(error, '') ORDER BY 3 DESC, 4 DESC LIMIT 20

-- admin: unread_ids
SELECT t.id FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, n FROM unnest($3, $4) WITH ORDINALITY AS u(c0, c1, n)) g CROSS JOIN LATERAL (SELECT * FROM "app"."__outbox" AS t WHERE t.id BETWEEN g.c0 AND g.c1 AND t.id NOT IN (SELECT c0 FROM (SELECT c0::int8 AS c0, n FROM unnest($1) WITH ORDINALITY AS u(c0, n)) x) ORDER BY t.id LIMIT $2) t ORDER BY t.id LIMIT $2

-- admin: next_ids
SELECT r.event_id FROM "app"."__afterword_deliveries" AS r WHERE r.key_hash BETWEEN $2 AND $2 AND r.sink_id BETWEEN 5 AND 5 AND r.state = 'waiting' AND r.event_id > $1 ORDER BY r.key_hash ASC, r.sink_id ASC, r.event_id ASC LIMIT 100

-- admin: filtered_rows
SELECT t."id", (t."aggregate")::text, (t."op")::text, (t."payload")::text, (t."tenant")::text, (t."created_at")::timestamptz, (t."afterword_details")::text, t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "app"."__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "app"."__outbox" t WHERE t.id < $1 AND t.dispatched_at IS NULL AND (t.dead OR (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.state = 'dead' LIMIT 1) IS NOT NULL) ORDER BY t.id DESC LIMIT $2

-- admin: event_progress
SELECT t.id, (t.dispatched_at)::timestamptz, t.attempts, t.dead, coalesce(t.state, '') = 'pending_hold', coalesce(t.state, '') = 'suppressed', (SELECT compensated_by FROM "app"."__afterword_claims" c WHERE c.event_id = t.id) IS NOT NULL, t.dispatched_at IS NOT NULL FROM "app"."__outbox" AS t WHERE t.id = ANY($1) ORDER BY t.id

-- admin: full_delivery_rows
SELECT event_id, sink_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error, finished FROM "app"."__afterword_deliveries" d WHERE d.event_id = ANY($1) AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $2::text UNION ALL SELECT -4450840375673487157 AS sink_id))

-- admin: mark_replayed
UPDATE "app"."__afterword_deliveries" AS d SET replayed_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8, replays_whole = TRUE WHERE event_id = ANY($1) AND sink_id = 5

-- admin: orphans
SELECT event_id, key_hash FROM "app"."__afterword_deliveries" AS d WHERE d.state = 'dead' AND d.sink_id + 0 = 5 AND coalesce(d.error, '') = $1::text AND (SELECT 1 FROM "app"."__outbox" AS t WHERE t.id = d.event_id) IS NULL

-- admin: delete_deliveries
DELETE FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = ANY($1) AND d.sink_id + 0 = 5

-- admin: accepted_orphans
SELECT d.event_id FROM "app"."__afterword_deliveries" d WHERE d.state = 'accepted' AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $1::text UNION ALL SELECT -4450840375673487157 AS sink_id)) AND (SELECT 1 FROM "app"."__outbox" AS t WHERE t.id = d.event_id) IS NULL LIMIT 9

-- admin: delete_accepted_orphans
DELETE FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = ANY($1) AND d.state = 'accepted' AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $2::text UNION ALL SELECT -4450840375673487157 AS sink_id)) AND (SELECT 1 FROM "app"."__outbox" AS t WHERE t.id = d.event_id) IS NULL

-- admin: reopen_events
UPDATE "app"."__outbox" AS t SET dispatched_at = NULL, dead = FALSE WHERE t.id = ANY($1)

-- epochs: identify
SELECT <server>, <epochs>, <table>, <last_id>, (extract(epoch FROM clock_timestamp()) * 1000)::int8

-- epochs: observe
SELECT <server>, <epochs>, <table>, <started_at>, <last_id>, (extract(epoch FROM clock_timestamp()) * 1000)::int8, e.epoch, e.server, e.origin, e.table_id, e.id_column, e.recorded_id, e.recorded_ms, e.fingerprint, e.error, (SELECT 1 FROM "app"."__outbox" AS t WHERE t.id = e.recorded_id AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' LIMIT 1), <row_security_fix> FROM "app"."__afterword_epochs" e WHERE name = E'__outbox' AND e.epoch = (SELECT max(epoch) FROM "app"."__afterword_epochs" WHERE name = E'__outbox')

-- epochs: list_epochs
SELECT epoch, began_ms, after_id, max_id, lost_id, diverged, error FROM "app"."__afterword_epochs" WHERE name = E'__outbox' ORDER BY epoch

-- epochs: lock_epochs
SELECT 1 FROM "app"."__afterword_epochs" t WHERE name = E'__outbox' ORDER BY epoch FOR NO KEY UPDATE OF t

-- epochs: highest_id_below
SELECT t."id" FROM "app"."__outbox" t WHERE t."id" < $1 ORDER BY t."id" DESC LIMIT 1

-- epochs: insert_epoch
INSERT INTO "app"."__afterword_epochs" (name, server, origin, table_id, id_column, epoch, began_ms, after_id, max_id, recorded_id, recorded_ms, lost_id, fingerprint, diverged) VALUES ($1::text, $2::text, $3::text, $4::text, $5::text, $6, $7, $8, $9, $10, $11, NULL, NULL, FALSE) ON CONFLICT DO NOTHING

-- epochs: update_epoch
UPDATE "app"."__afterword_epochs" SET server = $1::text, recorded_ms = $2 WHERE name = E'__outbox' AND epoch = $3

-- epochs: raise_recorded_id
UPDATE "app"."__afterword_epochs" SET recorded_id = $2, recorded_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8, fingerprint = $3::text WHERE name = E'__outbox' AND epoch = $1 AND recorded_id < $2

-- epochs: first_id_above_generator
SELECT t."id" FROM "app"."__outbox" t WHERE t."id" > <last_id> AND t."id" <= $1 ORDER BY t."id" LIMIT 1

-- epochs: first_new_id
SELECT t.id FROM "app"."__outbox" AS t WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.id > $1 AND (t."created_at" IS NULL OR NOT (t."created_at" < $2::timestamptz)) ORDER BY t.id LIMIT 1

-- epochs: highest_old_id
SELECT t."id" FROM "app"."__outbox" t WHERE t.id < $1 AND NOT (dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.id > $2 AND (t."created_at" IS NULL OR NOT (t."created_at" < $3::timestamptz))) ORDER BY t."id" DESC LIMIT 1

-- epochs: first_restarted_id
SELECT t.id FROM "app"."__outbox" AS t WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.id <= $1 AND NOT (t."created_at" < $2::timestamptz) AND t."created_at" < $3::timestamptz ORDER BY t.id LIMIT 1

-- epochs: count_rows_to_move
SELECT count(*) FROM "app"."__outbox" AS t WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (t.id > $1 OR t."id" <= $2)

-- epochs: lock_rows_to_move
SELECT t.id FROM "app"."__outbox" AS t WHERE t.id > $1 AND t.id < $2 AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (t.id > $3 OR t."id" <= $4) ORDER BY t.id LIMIT 4096 FOR UPDATE OF t

-- epochs: move_rows
UPDATE "app"."__outbox" AS t SET id = m.c1 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, n FROM unnest($1, $2) WITH ORDINALITY AS u(c0, c1, n)) m WHERE t.id = m.c0

-- epochs: move_rows
UPDATE "app"."__afterword_claims" AS t SET compensated_by = m.c1 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, n FROM unnest($1, $2) WITH ORDINALITY AS u(c0, c1, n)) m WHERE t.compensated_by = m.c0

-- epochs: fingerprint_cells
SELECT (t."created_at")::timestamptz FROM "app"."__outbox" AS t WHERE t.id = $1

-- epochs: is_first_row_pending
SELECT dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' FROM "app"."__outbox" AS t WHERE t.id IS NOT NULL ORDER BY t.id LIMIT 1

-- epochs: any_delivery
SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $1::text UNION ALL SELECT -4450840375673487157 AS sink_id)) LIMIT 1

-- epochs: delete_stale_deliveries
DELETE FROM "app"."__afterword_deliveries" AS d WHERE d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $1::text UNION ALL SELECT -4450840375673487157 AS sink_id)) AND (d.event_id <= $2 OR (SELECT 1 FROM "app"."__outbox" AS t WHERE t.id = d.event_id) IS NULL)

-- relay: unread_from
SELECT t."afterword_order", NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, t."id", (t."aggregate")::text, (t."aggregate")::text, (t."op")::text FROM "app"."events" AS t WHERE t."afterword_order" >= $1 AND t."published_at" IS NULL AND (SELECT coalesce(sum(CASE WHEN d.sink_id = -7842489710974885609 THEN 2 ELSE 1 END), 0) FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = t."afterword_order" AND (d.sink_id + 0 IN (5, 6) OR d.sink_id + 0 = -7842489710974885609 AND d.finished LIKE '1_1%')) < 2 ORDER BY t."afterword_order" LIMIT $2

-- relay: mark_dispatched
UPDATE "app"."events" AS t SET "published_at" = now() WHERE t."afterword_order" = ANY($1) AND t."published_at" IS NULL

-- relay: set_lock_timeout
SELECT FROM set_config('lock_timeout', greatest(extract(epoch FROM current_setting('deadlock_timeout')::interval) * 500, 1)::int::text, true)

-- relay: any_still_pending
SELECT 1 FROM "app"."events" AS t WHERE t."afterword_order" = ANY($1) AND t."published_at" IS NULL LIMIT 1

-- relay: reopen_events
UPDATE "app"."events" AS t SET "published_at" = NULL WHERE t."afterword_order" = ANY($1)

-- relay: arrivals
SELECT arrivals FROM "app"."__afterword_relays" AS r WHERE r.name = E'app.events'

-- relay: set_arrivals
UPDATE "app"."__afterword_relays" AS r SET arrivals = $1::text WHERE r.name = E'app.events'

-- relay: unnumbered_keys
SELECT t."id" FROM "app"."events" AS t WHERE "afterword_order" IS NULL AND "published_at" IS NULL ORDER BY t."id", age(xmin) DESC, cmin::text::int8, ctid LIMIT 8192

-- relay: last_number
SELECT numbered FROM "app"."__afterword_relays" AS r WHERE r.name = E'app.events'

-- relay: lock_last_number
UPDATE "app"."__afterword_relays" AS r SET numbered = r.numbered WHERE r.name = E'app.events' AND r.numbered = $1

-- relay: assign_numbers
UPDATE "app"."events" AS t SET "afterword_order" = (SELECT numbered FROM "app"."__afterword_relays" AS r WHERE r.name = E'app.events') + m.n FROM (SELECT c0::int8 AS c0, n FROM unnest($1) WITH ORDINALITY AS u(c0, n)) m WHERE t."id" = m.c0

-- relay: advance_last_number
UPDATE "app"."__afterword_relays" AS r SET numbered = coalesce((SELECT max("afterword_order") FROM "app"."events" WHERE "afterword_order" > r.numbered), r.numbered) WHERE r.name = E'app.events'

-- relay: relay_markers
SELECT name, marker FROM "app"."__afterword_relays"

-- relay with random ids: unnumbered_keys_by_creation
SELECT w.c0 FROM (SELECT u.*, max(CASE WHEN arrival > 0 THEN 0 ELSE 1 END) OVER (PARTITION BY key_hash, is_new) AS needs_time FROM (SELECT t."id" AS c0, 0 AS arrival, CASE WHEN 0 = 0 THEN 0 ELSE 1 END AS is_new, t."created_at" AS created, CAST(t."aggregate" AS text) AS key_hash FROM "app"."events" AS t WHERE 1 = 1 AND 1 = 1) u) w ORDER BY is_new, CASE WHEN needs_time = 0 THEN arrival END, created, arrival LIMIT 8192

-- relay with random ids: failing_row
SELECT (w.c0)::text FROM (SELECT c0, arrival, created, CASE WHEN arrival > 0 THEN 0 ELSE 1 END AS lacks_arrival, max(CASE WHEN arrival > 0 THEN 0 ELSE 1 END) OVER (PARTITION BY key_hash, is_new) AS needs_time, count(*) OVER (PARTITION BY key_hash, is_new) AS row_count, count(*) OVER (PARTITION BY key_hash, is_new, created) AS ties, max(arrival) OVER (PARTITION BY key_hash, is_new ORDER BY created, arrival ROWS UNBOUNDED PRECEDING) AS highest_arrival FROM (SELECT t."aggregate" AS c0, 0 AS arrival, CASE WHEN 0 = 0 THEN 0 ELSE 1 END AS is_new, t."created_at" AS created, CAST(t."aggregate" AS text) AS key_hash FROM "app"."events" AS t WHERE 1 = 1 AND 1 = 1) u) w WHERE lacks_arrival = 1 AND ties > 1 OR needs_time = 1 AND (created IS NULL AND row_count > 1 OR arrival < highest_arrival) LIMIT 1

-- leadership: insert_slot_if_missing
INSERT INTO "app"."__afterword_logs" (slot, deployment, lease_id, instance_id, instance, expires_ms) VALUES (E'afterword', E'', 0, 0, '', 0) ON CONFLICT DO NOTHING

-- leadership: leader
SELECT instance_id, expires_ms > (extract(epoch FROM clock_timestamp()) * 1000)::int8, deployment, instance, bookmark, trouble, requests FROM "app"."__afterword_logs" WHERE slot = E'afterword'

-- leadership: check_leadership
SELECT 1 FROM "app"."__afterword_logs" WHERE slot = E'afterword' AND lease_id = $1

-- leadership: renew_leadership
UPDATE "app"."__afterword_logs" SET expires_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8 + 10000 WHERE slot = E'afterword' AND lease_id = $1

-- leadership: acquire_leadership
UPDATE "app"."__afterword_logs" SET deployment = E'', lease_id = $1, instance_id = $2, instance = $3::text, expires_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8 + 10000 WHERE slot = E'afterword' AND (1 = 0 OR deployment = E'' AND (expires_ms <= (extract(epoch FROM clock_timestamp()) * 1000)::int8 OR instance_id = ANY($4)))

-- leadership: resign_leadership
UPDATE "app"."__afterword_logs" SET lease_id = 0, expires_ms = 0 WHERE slot = E'afterword' AND lease_id = $1

-- leadership: end_expired_leadership
UPDATE "app"."__afterword_logs" SET lease_id = 0 WHERE slot = E'afterword' AND expires_ms <= (extract(epoch FROM clock_timestamp()) * 1000)::int8

-- checkpoints: store_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = coalesce($1::text, bookmark), partitions = coalesce($2::text, partitions), trouble = $3::text, cursors = $4::text, buffered = $5::text, expires_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8 + 10000 WHERE slot = E'afterword' AND lease_id = $6

-- checkpoints: buffered_events
SELECT buffered FROM "app"."__afterword_logs" WHERE slot = E'afterword' AND expires_ms > (extract(epoch FROM clock_timestamp()) * 1000)::int8

-- checkpoints: store_first_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = $1::text, deployment = $2::text WHERE slot = E'afterword' AND bookmark IS NULL

-- checkpoints: slot_column
SELECT cursors FROM "app"."__afterword_logs" WHERE slot = E'afterword'

-- checkpoints: amend_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = $1::text WHERE slot = E'afterword' AND lease_id = 0 AND bookmark = $2::text

-- checkpoints: replace_checkpoint
UPDATE "app"."__afterword_logs" SET bookmark = $1::text, partitions = NULL, trouble = NULL, requests = NULL WHERE slot = E'afterword'

-- checkpoints: lock_snapshot_requests
SELECT requests FROM "app"."__afterword_logs" t WHERE slot = E'afterword' AND bookmark IS NOT NULL FOR NO KEY UPDATE OF t

-- checkpoints: store_snapshot_requests
UPDATE "app"."__afterword_logs" SET requests = $1::text WHERE slot = E'afterword'

-- journal: insert_block_part
INSERT INTO "app"."__afterword_journal" (capture, last_id, part, first_id, created_at, kept_ms, events) SELECT c0, c1, c2, c3, c4, c5, c6 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::int8 AS c2, c3::int8 AS c3, c4::timestamptz AS c4, c5::int8 AS c5, c6::text AS c6, n FROM unnest($1, $2, $3, $4, $5, $6, $7) WITH ORDINALITY AS u(c0, c1, c2, c3, c4, c5, c6, n)) m WHERE 1 = 1 ON CONFLICT DO NOTHING

-- journal: block_parts
SELECT first_id, last_id, events FROM "app"."__afterword_journal" t WHERE capture = 3 AND last_id = (SELECT last_id FROM "app"."__afterword_journal" b WHERE capture = 3 AND last_id >= $1 AND kept_ms IS NOT NULL ORDER BY capture, last_id, part LIMIT 1) ORDER BY part

-- journal: block_time
SELECT (b.created_at)::timestamptz FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= $1 ORDER BY capture, last_id, part LIMIT 1

-- journal: listed_blocks
SELECT first_id, last_id, kept_ms FROM "app"."__afterword_journal" t WHERE capture = -3265937679168596351 AND last_id <= coalesce((SELECT last_id FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= $1 ORDER BY capture, last_id, part LIMIT 1), $2) AND first_id < $2 AND part = 0 AND (kept_ms >= $3 OR last_id + 0 >= $4) ORDER BY capture DESC, last_id DESC LIMIT 100

-- journal: empty_buckets
SELECT k.c0 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::int8 AS c2, n FROM unnest($1, $2, $3) WITH ORDINALITY AS u(c0, c1, c2, n)) k WHERE (SELECT 1 FROM "app"."__afterword_dispositions" p WHERE p.capture = -3265937679168596351 AND p.bucket = k.c0 LIMIT 1) IS NOT NULL AND (SELECT 1 FROM "app"."__afterword_spool" AS t WHERE t.id BETWEEN k.c1 AND k.c2 ORDER BY t.id LIMIT 1) IS NULL AND coalesce((SELECT b.first_id FROM "app"."__afterword_journal" b WHERE b.capture = -3265937679168596351 AND b.last_id >= k.c1 ORDER BY b.capture, b.last_id LIMIT 1), 9223372036854775807) > k.c2

-- journal: event_schemas
SELECT id, definition FROM "app"."__afterword_event_schemas" WHERE id = ANY($1)

-- journal: max_journal_id
SELECT last_id FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 ORDER BY capture DESC, last_id DESC LIMIT 1

-- journal: prunable_blocks
SELECT last_id, kept_ms FROM "app"."__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= $1 AND last_id < $2 AND kept_ms IS NULL AND (first_id < last_id OR (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = b.last_id) IS NULL) ORDER BY capture, last_id LIMIT 100

-- journal: delete_blocks
DELETE FROM "app"."__afterword_journal" WHERE capture = -3265937679168596351 AND last_id = ANY($1)

-- journal: insert_event_schema
INSERT INTO "app"."__afterword_event_schemas" (id, definition) SELECT c0, c1 FROM (SELECT c0::int8 AS c0, c1::text AS c1, n FROM unnest($1, $2) WITH ORDINALITY AS u(c0, c1, n)) m WHERE 1 = 1 ON CONFLICT DO NOTHING

-- retry store: insert_parked_events
INSERT INTO "app"."__afterword_spool" (id, lsn, place, name, aggregate, op, created_at, event) SELECT c0, c1, c2, c3, c4, c5, c6, c7 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::int8 AS c2, c3::text AS c3, c4::text AS c4, c5::text AS c5, c6::timestamptz AS c6, c7::text AS c7, n FROM unnest($1, $2, $3, $4, $5, $6, $7, $8) WITH ORDINALITY AS u(c0, c1, c2, c3, c4, c5, c6, c7, n)) m WHERE 1 = 1 ON CONFLICT DO NOTHING

-- retry store: pending_rows
SELECT t.id, t.aggregate, t.op, t.event, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM "app"."__afterword_spool" AS t WHERE t.id = ANY($1) AND 1 = 1 ORDER BY t.id

-- retry store: forget_log_positions
UPDATE "app"."__afterword_spool" SET lsn = 0 WHERE lsn > 0

-- retry store: parked_since
SELECT (SELECT key_hash FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state <> 'accepted' AND d.replayed_ms IS NULL), lsn, place FROM "app"."__afterword_spool" t WHERE lsn > 0 AND lsn >= $1 ORDER BY lsn DESC, place DESC LIMIT 100000

-- retry store: parked_from_id
SELECT key_hash, event_id FROM "app"."__afterword_deliveries" d WHERE event_id BETWEEN $1 AND $2 AND sink_id + 0 = 5 AND d.state <> 'accepted' AND d.replayed_ms IS NULL

-- retry store: any_blocking_event_before
SELECT 1 FROM "app"."__afterword_spool" t WHERE aggregate = $1::text AND id < $2 AND (SELECT w.state FROM "app"."__afterword_deliveries" w WHERE w.event_id = t.id AND w.sink_id = 5) IN ('waiting', 'dead') ORDER BY aggregate, id LIMIT 1

-- retry store: make_due
UPDATE "app"."__afterword_deliveries" AS u SET due_ms = 0 WHERE event_id = ANY($1) AND sink_id + 0 = 5

-- retry store: first_dead_op
SELECT e.op FROM "app"."__afterword_spool" e WHERE e.aggregate = $3::text AND e.id >= $1 AND e.id < $2 AND (SELECT x.state FROM "app"."__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead' ORDER BY e.aggregate, e.id LIMIT 1

-- retry store: unblocked_events
WITH barriers AS MATERIALIZED (SELECT aggregate, id FROM "app"."__afterword_spool" b WHERE op IN ('truncate', 'purge', 'resync-begin', 'resync-end') AND (SELECT w.state FROM "app"."__afterword_deliveries" w WHERE w.event_id = b.id AND w.sink_id = 5) IN ('waiting', 'dead') AND NOT (op = 'resync-end' AND EXISTS (SELECT 1 FROM "app"."__afterword_spool" e WHERE e.aggregate = b.aggregate AND e.id >= b.place AND e.id < b.id AND (SELECT x.state FROM "app"."__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead'))) SELECT event_id FROM "app"."__afterword_deliveries" d WHERE sink_id = 5 AND due_ms = 9223372036854775807 AND NOT EXISTS (SELECT 1 FROM barriers g WHERE g.id < d.event_id AND g.aggregate = (SELECT aggregate FROM "app"."__afterword_spool" WHERE id = d.event_id)) LIMIT 100

-- retry store: supersedable_by_table
SELECT e.id FROM "app"."__afterword_spool" e WHERE e.aggregate = $1::text AND e.id < $2 AND (SELECT 1 FROM "app"."__afterword_deliveries" AS t WHERE t.event_id = e.id AND t.sink_id = 5 AND (t.state = 'dead' AND coalesce(t.uncovered, '') <> '[]' OR t.state = 'waiting' AND t.replayed_ms IS NOT NULL AND coalesce(t.uncovered, '') <> '[]')) IS NOT NULL

-- retry store: delete_obsolete_deliveries
DELETE FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = ANY($1) AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $2::text UNION ALL SELECT -3265937679168596351 AS sink_id)) AND (d.state <> 'waiting' OR d.sink_id NOT IN (5)) AND d.state <> 'dead'

-- retry store: delete_unparked
DELETE FROM "app"."__afterword_spool" AS t WHERE t.id = ANY($1) AND (SELECT 1 FROM "app"."__afterword_deliveries" AS d WHERE d.event_id = t.id AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $2::text UNION ALL SELECT -3265937679168596351 AS sink_id)) LIMIT 1) IS NULL

-- retry store: barriers
SELECT aggregate, id FROM "app"."__afterword_spool" b WHERE op IN ('truncate', 'purge', 'resync-begin', 'resync-end') AND (SELECT w.state FROM "app"."__afterword_deliveries" w WHERE w.event_id = b.id AND w.sink_id = 5) IN ('waiting', 'dead') AND NOT (op = 'resync-end' AND EXISTS (SELECT 1 FROM "app"."__afterword_spool" e WHERE e.aggregate = b.aggregate AND e.id >= b.place AND e.id < b.id AND (SELECT x.state FROM "app"."__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead')) ORDER BY id

-- retry store: backlog
WITH held AS MATERIALIZED (SELECT key_hash AS c0 FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms = 9223372036854775807) SELECT b.events, (SELECT (t.created_at)::timestamptz FROM "app"."__afterword_spool" t WHERE t.id = b.oldest), b.oldest, (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = r.event_id AND (t.event)::jsonb -> $1 = $2::jsonb) IS NOT NULL), (SELECT count(*) FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND state = 'dead' AND (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = r.event_id AND (t.event)::jsonb -> $1 = $2::jsonb) IS NOT NULL), (SELECT error FROM "app"."__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "app"."__afterword_spool" t WHERE t.id = r.event_id AND (t.event)::jsonb -> $1 = $2::jsonb) IS NOT NULL ORDER BY failures DESC LIMIT 1) FROM (SELECT count(*) AS events, min(t.id) AS oldest FROM "app"."__afterword_spool" AS t WHERE 1 = 1 AND NOT (1 = 0) AND (SELECT 1 FROM "app"."__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state = 'waiting') IS NOT NULL AND (t.event)::jsonb -> $1 = $2::jsonb) b

-- cascade indexes: insert_index_entries
INSERT INTO "app"."__afterword_cascades" (capture, index_id, row_id, parent, cells) SELECT c0, c1, c2, c3, c4 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::text AS c2, c3::int8 AS c3, c4::text AS c4, n FROM unnest($1, $2, $3, $4, $5) WITH ORDINALITY AS u(c0, c1, c2, c3, c4, n)) m WHERE 1 = 1 ON CONFLICT DO NOTHING

-- cascade indexes: delete_index_entries
DELETE FROM "app"."__afterword_cascades" WHERE capture = -3265937679168596351 AND index_id = $1 AND row_id IN ($2::text)

-- cascade indexes: indexed_children
SELECT t.row_id, coalesce(t.cells, (SELECT e.cells FROM "app"."__afterword_cascades" e WHERE e.capture = t.capture AND e.index_id = t.index_id AND e.row_id = t.row_id AND e.cells IS NOT NULL)) FROM "app"."__afterword_cascades" AS t WHERE capture = -3265937679168596351 AND index_id = $1 AND parent = $2 ORDER BY t.row_id LIMIT 100

-- cascade indexes: first_index_entries
SELECT index_id, row_id FROM "app"."__afterword_cascades" t WHERE capture = -3265937679168596351 AND index_id BETWEEN $1 AND $2 ORDER BY capture, index_id, row_id LIMIT 100

-- cascade indexes: delete_index_entries_through
DELETE FROM "app"."__afterword_cascades" WHERE capture = -3265937679168596351 AND index_id = $1 AND row_id <= $2::text

-- rewrites: lock_block
SELECT kept_ms FROM "app"."__afterword_journal" t WHERE capture = 3 AND last_id = $1 AND part = 0 FOR NO KEY UPDATE OF t

-- rewrites: update_first_part
UPDATE "app"."__afterword_journal" SET events = $1::text WHERE capture = 3 AND last_id = $2 AND part = 0

-- rewrites: delete_later_parts
DELETE FROM "app"."__afterword_journal" WHERE capture = 3 AND last_id = $1 AND part > 0

-- rewrites: parked_events_after
SELECT id, event FROM "app"."__afterword_spool" t WHERE aggregate = $1::text AND id > $2 ORDER BY aggregate, id LIMIT 100

-- rewrites: lock_parked_events
SELECT id, event FROM "app"."__afterword_spool" AS t WHERE t.id = ANY($1) ORDER BY t.id FOR NO KEY UPDATE OF t

-- rewrites: update_parked_event
UPDATE "app"."__afterword_spool" SET event = $1::text WHERE id = $2

-- rewrites: index_entries_after
SELECT row_id, cells FROM "app"."__afterword_cascades" t WHERE capture = -3265937679168596351 AND index_id = $1 AND row_id > $2::text AND cells IS NOT NULL ORDER BY capture, index_id, row_id LIMIT 100

-- rewrites: update_index_entry
UPDATE "app"."__afterword_cascades" SET cells = $1::text WHERE capture = -3265937679168596351 AND index_id = $2 AND row_id = $3::text AND cells = $4::text

-- log sets: store_sets
INSERT INTO "app"."__afterword_log_sets" (capture, id, commit_lsn, first_event, last_event, row_count, created_us, expires_us, release_us, key_word, key_bits, state, requester, tenant, txid, tags, roles, details) SELECT c0, c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13, c14, c15, c16, c17 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::int8 AS c2, c3::int8 AS c3, c4::int8 AS c4, c5::int8 AS c5, c6::int8 AS c6, c7::int8 AS c7, c8::int8 AS c8, c9::int8 AS c9, c10::int8 AS c10, c11::text AS c11, c12::text AS c12, c13::text AS c13, c14::text AS c14, c15::text AS c15, c16::text AS c16, c17::text AS c17, n FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18) WITH ORDINALITY AS u(c0, c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13, c14, c15, c16, c17, n)) m WHERE 1 = 1 ON CONFLICT (capture, id) DO UPDATE SET last_event = excluded.last_event, row_count = excluded.row_count, expires_us = excluded.expires_us, release_us = excluded.release_us, state = excluded.state, tags = excluded.tags, roles = excluded.roles, details = excluded.details

-- log sets: settle_sets
UPDATE "app"."__afterword_log_sets" SET state = $1::text, release_us = NULL, settled_us = 1000 * (extract(epoch FROM clock_timestamp()) * 1000)::int8 WHERE capture = -3265937679168596351 AND id = ANY($2)

-- log sets: find_sets
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "app"."__afterword_log_sets" t WHERE capture = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND (requester = $1::text OR tags LIKE '%<0b4cf541687a1148>%')) AND tags LIKE '%<0b4cf541687a1148>%' AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= $2 THEN 'released' ELSE state END = $3::text AND id = ANY(ARRAY(SELECT owner FROM (SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE kind = -3265937679168596352 AND word = ANY($4) UNION ALL SELECT key_word, id, key_bits FROM "app"."__afterword_log_sets" WHERE key_word = ANY($5) AND capture + 0 = -3265937679168596351) w WHERE bits & $6 <> 0)) ORDER BY id + 0 DESC LIMIT $7 OFFSET $8

-- log sets: find_sets
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "app"."__afterword_log_sets" t WHERE capture + 0 = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND (requester = $1::text OR tags LIKE '%<0b4cf541687a1148>%')) AND row_count >= $2 AND row_count > 1 AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= $3 THEN 'released' ELSE state END = $4::text ORDER BY id + 0 DESC LIMIT $5 OFFSET $6

-- log sets: count_sets
SELECT count(*) FROM "app"."__afterword_log_sets" t WHERE capture = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND (requester = $1::text OR tags LIKE '%<0b4cf541687a1148>%')) AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= $2 THEN 'released' ELSE state END = $3::text

-- log sets: set_of_commit
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "app"."__afterword_log_sets" WHERE commit_lsn = $1 AND created_us = $2 AND capture + 0 = -3265937679168596351

-- log sets: due_for_release
SELECT id FROM "app"."__afterword_log_sets" WHERE release_us <= $1 AND capture + 0 = -3265937679168596351 ORDER BY release_us LIMIT 100

-- log sets: held_log_totals
SELECT (SELECT CAST(sum(events) AS integer) FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 AND outcome IS NULL), count(*), min(created_us) FROM "app"."__afterword_log_sets" WHERE release_us = 9223372036854775807 AND capture + 0 = -3265937679168596351

-- log sets: scan_sets
SELECT id, created_us, release_us IS NULL AND coalesce(settled_us, expires_us) < $1 AND (SELECT 1 FROM "app"."__afterword_holds" h WHERE h.set_id = t.id LIMIT 1) IS NULL FROM "app"."__afterword_log_sets" t WHERE capture = -3265937679168596351 AND id >= $2 ORDER BY capture, id LIMIT 100

-- log sets: first_needed_events
SELECT min(first_event), (SELECT min(id) FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351) FROM (SELECT first_event FROM "app"."__afterword_log_sets" WHERE capture = -3265937679168596351 ORDER BY capture, id LIMIT 100) s

-- holds: store_holds
INSERT INTO "app"."__afterword_holds" (capture, id, set_id, events, outcome) SELECT c0, c1, c2, c3, c4 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::int8 AS c2, c3::int8 AS c3, c4::int8 AS c4, n FROM unnest($1, $2, $3, $4, $5) WITH ORDINALITY AS u(c0, c1, c2, c3, c4, n)) m WHERE 1 = 1 ON CONFLICT (capture, id) DO UPDATE SET outcome = excluded.outcome

-- holds: count_queued
UPDATE "app"."__afterword_holds" SET events = events + $1 WHERE capture = -3265937679168596351 AND id = $2

-- holds: end_holds
UPDATE "app"."__afterword_holds" SET outcome = 1 WHERE set_id = ANY($1) AND capture + 0 = -3265937679168596351 AND outcome + 0 IS NULL

-- holds: any_hold
SELECT id FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 LIMIT 1

-- holds: ended_holds
SELECT id, set_id, outcome FROM "app"."__afterword_holds" WHERE outcome IS NOT NULL AND capture + 0 = -3265937679168596351 ORDER BY id + 0 LIMIT 100

-- holds: lasting_holds
SELECT id, set_id, outcome FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 AND id = ANY($1) AND outcome + 0 IS NULL

-- holds: delete_by_id
DELETE FROM "app"."__afterword_holds" WHERE capture = -3265937679168596351 AND id = ANY($1)

-- bitmaps: add_bits
INSERT INTO "app"."__afterword_bitmaps" (kind, word, owner, bits) SELECT c0, c1, c2, c3 FROM (SELECT c0::int8 AS c0, c1::int8 AS c1, c2::int8 AS c2, c3::int8 AS c3, n FROM unnest($1, $2, $3, $4) WITH ORDINALITY AS u(c0, c1, c2, c3, n)) m WHERE 1 = 1 ON CONFLICT (kind, word, owner) DO UPDATE SET bits = "app"."__afterword_bitmaps".bits | excluded.bits

-- bitmaps: bitmap_words
SELECT word, owner, bits FROM (SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE kind = -3265937679168596350 AND word = ANY($1)) w WHERE owner + 0 BETWEEN $2 AND $3

-- bitmaps: bitmap_words
SELECT word, owner, bits FROM (SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE kind = -3265937679168596352 AND word = ANY($1) UNION ALL SELECT key_word, id, key_bits FROM "app"."__afterword_log_sets" WHERE key_word = ANY($2) AND capture + 0 = -3265937679168596351) w WHERE owner + 0 BETWEEN $3 AND $4

-- bitmaps: queued_words
SELECT word, owner, bits FROM "app"."__afterword_bitmaps" WHERE owner = ANY($1) AND kind + 0 = -3265937679168596350 AND word >= $2 ORDER BY word LIMIT 100

-- bitmaps: delete_bitmaps
DELETE FROM "app"."__afterword_bitmaps" WHERE owner = ANY($1) AND kind + 0 IN (-3265937679168596350, -3265937679168596349)

-- bitmaps: delete_bitmaps_between
DELETE FROM "app"."__afterword_bitmaps" WHERE owner BETWEEN $1 AND $2 AND kind + 0 IN (-3265937679168596348, -3265937679168596345)

-- marks: insert_mark
INSERT INTO "app"."__afterword_marks" (capture, id, token_hash, created_ms, purpose) VALUES (-3265937679168596351, $1, $2, (extract(epoch FROM clock_timestamp()) * 1000)::int8, $3::text)

-- marks: update_mark
UPDATE "app"."__afterword_marks" SET purpose = $1::text WHERE capture = -3265937679168596351 AND id = $2

-- marks: mark
SELECT id, token_hash, purpose, commit_lsn, event_id, is_applied FROM "app"."__afterword_marks" WHERE capture = -3265937679168596351 AND id = $1

-- marks: unsettled_undos
SELECT id, token_hash, purpose, commit_lsn, event_id, is_applied FROM "app"."__afterword_marks" WHERE capture = -3265937679168596351 AND id >= 72057594037927936 AND NOT (is_settled)

-- marks: record_mark_read
UPDATE "app"."__afterword_marks" SET commit_lsn = $1, event_id = $2 WHERE capture = -3265937679168596351 AND id = $3 AND commit_lsn IS NULL

-- marks: set_mark_flag
UPDATE "app"."__afterword_marks" SET is_applied = TRUE WHERE capture = -3265937679168596351 AND id = $1 AND NOT (is_applied)

-- marks: prunable_marks
SELECT id FROM "app"."__afterword_marks" WHERE capture = -3265937679168596351 AND (commit_lsn < $1 OR created_ms < $2) AND (id < 72057594037927936 OR is_settled AND coalesce(event_id, 0) <= $3) ORDER BY capture, id LIMIT 100

-- marks: delete_restored_blocks
DELETE FROM "app"."__afterword_journal" WHERE capture = 3265937679168596350 AND last_id BETWEEN $1 AND $2

-- retention: scan
SELECT t.id, (NOT t.dead AND t.dispatched_at < $1::timestamptz OR NOT t.dead AND t.state = 'suppressed' AND t.created_at < $2::timestamptz) AND (SELECT 1 FROM "app"."change_sets" s WHERE s.id = t.change_set_id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected') IS NULL, t.created_at < $3::timestamptz FROM "app"."__outbox" t WHERE t.id >= $4 ORDER BY t.id LIMIT 100

-- retention: lock_expired
SELECT t.id FROM "app"."__outbox" t WHERE t.id = ANY($1) AND (NOT t.dead AND t.dispatched_at < $2::timestamptz OR NOT t.dead AND t.state = 'suppressed' AND t.created_at < $3::timestamptz) AND (SELECT 1 FROM "app"."change_sets" s WHERE s.id = t.change_set_id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected') IS NULL ORDER BY t.id FOR UPDATE OF t

-- retention: delete_expired
DELETE FROM "app"."__outbox" AS d WHERE id = ANY($1)

-- retention: delete_expired
DELETE FROM "app"."__afterword_deliveries" AS d WHERE event_id = ANY($1) AND state = 'accepted' AND d.sink_id + 0 = ANY(ARRAY(SELECT sink_id FROM "app"."__afterword_sinks" WHERE outbox = $2::text UNION ALL SELECT -4450840375673487157 AS sink_id))

-- retention: delete_expired
DELETE FROM "app"."__afterword_claims" AS d WHERE event_id = ANY($1) AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = d.event_id) IS NULL AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = d.compensated_by) IS NULL

-- retention: delete_expired
DELETE FROM "app"."__afterword_claims" AS d WHERE compensated_by = ANY($1) AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = d.event_id) IS NULL AND (SELECT 1 FROM "app"."__outbox" t WHERE t.id = d.compensated_by) IS NULL

-- retention: scan
SELECT t.id, NOT (t.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = t.id), '') <> 'force-rejected') AND coalesce(CASE WHEN t.state = 'undone' THEN t.reversed_at END, (SELECT decided_at FROM "app"."__afterword_terms" WHERE change_set_id = t.id), t.undo_window_expires_at) < $1::timestamptz AND (t.reversed_at IS NULL OR (SELECT 1 FROM "app"."change_sets" s WHERE s.id + 0 < t.id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected' LIMIT 1) IS NULL) AND (SELECT 1 FROM "app"."__outbox" e WHERE e.change_set_id = t.id LIMIT 1) IS NULL, t.created_at < $2::timestamptz FROM "app"."change_sets" t WHERE t.id >= $3 ORDER BY t.id LIMIT 100

-- retention: lock_expired
SELECT t.id FROM "app"."change_sets" t WHERE t.id = ANY($1) AND NOT (t.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = t.id), '') <> 'force-rejected') AND coalesce(CASE WHEN t.state = 'undone' THEN t.reversed_at END, (SELECT decided_at FROM "app"."__afterword_terms" WHERE change_set_id = t.id), t.undo_window_expires_at) < $2::timestamptz AND (t.reversed_at IS NULL OR (SELECT 1 FROM "app"."change_sets" s WHERE s.id + 0 < t.id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "app"."__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected' LIMIT 1) IS NULL) AND (SELECT 1 FROM "app"."__outbox" e WHERE e.change_set_id = t.id LIMIT 1) IS NULL ORDER BY t.id FOR UPDATE OF t

-- retention: delete_expired
DELETE FROM "app"."__afterword_reversals" WHERE delta_id = ANY(ARRAY(SELECT id FROM "app"."change_set_deltas" WHERE change_set_id = ANY($1)))

-- retention: delete_expired
DELETE FROM "app"."change_set_deltas" AS d WHERE change_set_id = ANY($1)

-- retention: delete_expired
DELETE FROM "app"."__afterword_terms" AS d WHERE change_set_id = ANY($1)

-- retention: delete_expired
DELETE FROM "app"."change_sets" AS d WHERE id = ANY($1)

-- store: format_version
SELECT max(version) FROM "app"."__afterword_format"

-- store: started_relays
SELECT name FROM "app"."__afterword_relays"

-- store: count_live_leases_by_source
SELECT s.outbox, count(l.lease_id) FROM "app"."__afterword_sinks" s LEFT JOIN "app"."__afterword_leases" l ON l.sink_id = s.sink_id AND l.expires_ms > (extract(epoch FROM clock_timestamp()) * 1000)::int8 WHERE s.deployment = $1::text GROUP BY s.outbox

-- store: any_undelivered_event
SELECT 1 FROM "app"."__outbox" t WHERE t.dispatched_at IS NULL AND coalesce(t.state, '') <> 'suppressed' LIMIT 1

-- store: delete_stalls
DELETE FROM stalls WHERE instance_id = $1 OR expires_ms <= (extract(epoch FROM clock_timestamp()) * 1000)::int8

-- store: insert_stalls
INSERT INTO stalls (instance_id, deployment, stalls, expires_ms) VALUES ($1, $2::text, $3::text, (extract(epoch FROM clock_timestamp()) * 1000)::int8 + 10000)

-- store: live_stalls
SELECT stalls FROM stalls WHERE deployment = $1::text AND expires_ms > (extract(epoch FROM clock_timestamp()) * 1000)::int8 ORDER BY instance_id

-- index lease: insert_if_missing
INSERT INTO index_leases (index_id, version, instance_id, expires_ms, definition, generation) VALUES (5, 0, 0, 0, 0, 0) ON CONFLICT DO NOTHING

-- index lease: generation
SELECT generation FROM index_leases WHERE index_id = 5 AND definition = 6

-- index lease: set_definition
UPDATE index_leases SET generation = generation + CASE WHEN definition = 6 THEN 0 ELSE 1 END, definition = 6 WHERE index_id = 5

-- index lease: acquire
UPDATE index_leases SET version = CASE WHEN version < ((extract(epoch FROM clock_timestamp()) * 1000)::int8) * 1000 THEN ((extract(epoch FROM clock_timestamp()) * 1000)::int8) * 1000 ELSE version + 1 END, instance_id = $1, expires_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8 + 10000, generation = generation + CASE WHEN definition = 6 THEN 0 ELSE 1 END, definition = 6 WHERE index_id = 5 AND (expires_ms <= (extract(epoch FROM clock_timestamp()) * 1000)::int8 OR instance_id = ANY($2))

-- index lease: current
SELECT version, instance_id FROM index_leases WHERE index_id = 5

-- index lease: renew
UPDATE index_leases SET expires_ms = (extract(epoch FROM clock_timestamp()) * 1000)::int8 + 10000 WHERE index_id = 5 AND version = $1

-- index lease: release
UPDATE index_leases SET expires_ms = 0 WHERE index_id = 5 AND version = $1

