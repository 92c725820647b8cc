-- read: max_id
SELECT t.id FROM "__outbox" t WHERE t.id IS NOT NULL ORDER BY t.id DESC LIMIT 1

-- read: unread_from
SELECT t."id", t."aggregate", t."op", t."payload", t."tenant", t."created_at", t."afterword_details", t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "__outbox" AS t WHERE t.id >= ?1 AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (SELECT 1 FROM "__afterword_deliveries" AS d WHERE d.event_id = t.id AND (d.sink_id + 0 IN (5) OR d.sink_id + 0 = -4450840375673487157 AND d.finished LIKE '1%') LIMIT 1) IS NULL ORDER BY t.id LIMIT ?2

-- read: unread_in_gaps
SELECT t."id", t."aggregate", t."op", t."payload", t."tenant", t."created_at", t."afterword_details", t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "__afterword_claims" c WHERE c.compensated_by = t.id) END FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?3) LIMIT -1 OFFSET 0) g CROSS JOIN "__outbox" AS t WHERE t.id BETWEEN g.c0 AND g.c1 AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (SELECT coalesce(sum(CASE WHEN d.sink_id = -4450840375673487157 THEN 2 ELSE 1 END), 0) FROM "__afterword_deliveries" AS d WHERE d.event_id = t.id AND (d.sink_id + 0 IN (5, 6) OR d.sink_id + 0 = -4450840375673487157 AND d.finished LIKE '1_1%')) < 2 AND t.id NOT IN (SELECT c0 FROM (SELECT value ->> 0 AS c0, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) x) ORDER BY t.id LIMIT ?2

-- read: pending_rows
SELECT t."id", t."aggregate", t."op", t."payload", t."tenant", t."created_at", t."afterword_details", t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "__outbox" AS t WHERE t.id IN (SELECT value FROM json_each(?1)) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' ORDER BY t.id

-- read: delivery_rows
SELECT d.event_id, d.sink_id, d.state, d.attempts, d.finished FROM "__afterword_deliveries" AS d WHERE d.event_id BETWEEN ?1 AND ?2 AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?3 UNION ALL SELECT -4450840375673487157 AS sink_id)

-- read: delivery_rows
SELECT d.event_id, d.sink_id, d.state, d.attempts, d.finished FROM "__afterword_deliveries" AS d WHERE d.event_id IN (SELECT value FROM json_each(?1)) AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?2 UNION ALL SELECT -4450840375673487157 AS sink_id)

-- read: claims_by
SELECT event_id, sinks FROM "__afterword_claims" WHERE event_id IN (SELECT value FROM json_each(?1)) AND event_id IS NOT NULL

-- read: store_claims
INSERT INTO "__afterword_claims" (event_id, sinks) SELECT c0, c1 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT (event_id) DO UPDATE SET sinks = excluded.sinks

-- record: lock_events
SELECT t.id, dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' FROM "__outbox" AS t WHERE t.id IN (SELECT value FROM json_each(?1)) ORDER BY t.id

-- record: store_deliveries
INSERT INTO "__afterword_deliveries" (sink_id, tracked, event_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error) SELECT ?2, TRUE, c0, c1, c2, c3, c4, c5, c6, c7 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, value ->> 3 AS c3, value ->> 4 AS c4, value ->> 5 AS c5, value ->> 6 AS c6, value ->> 7 AS c7, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT (event_id, sink_id) DO UPDATE SET key_hash = excluded.key_hash, attempts = excluded.attempts, failures = excluded.failures, backoff_ms = excluded.backoff_ms, due_ms = excluded.due_ms, state = excluded.state, error = excluded.error

-- record: store_summaries
INSERT INTO "__afterword_deliveries" (event_id, sink_id, key_hash, state, finished) SELECT c0, -4450840375673487157, 0, 'accepted', c1 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT (event_id, sink_id) DO UPDATE SET finished = excluded.finished

-- record: mark_dispatched
UPDATE "__outbox" AS t SET dispatched_at = strftime('%Y-%m-%dT%H:%M:%fZ', 'now') WHERE t.id IN (SELECT value FROM json_each(?1)) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed'

-- record: mark_dead
UPDATE "__outbox" AS t SET dead = TRUE WHERE t.id IN (SELECT value FROM json_each(?1)) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed'

-- record: raise_attempts
UPDATE "__outbox" AS t SET attempts = (SELECT max(d.attempts) FROM "__afterword_deliveries" AS d WHERE d.event_id = t.id AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?2 UNION ALL SELECT -4450840375673487157 AS sink_id)) WHERE t.id IN (SELECT value FROM json_each(?1)) AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.attempts < (SELECT max(d.attempts) FROM "__afterword_deliveries" AS d WHERE d.event_id = t.id AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?2 UNION ALL SELECT -4450840375673487157 AS sink_id))

-- record: delete_obsolete_deliveries
DELETE FROM "__afterword_deliveries" AS d WHERE d.event_id IN (SELECT value FROM json_each(?1)) AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?2 UNION ALL SELECT -4450840375673487157 AS sink_id) AND (d.state <> 'waiting' OR d.sink_id NOT IN (5)) AND (SELECT 1 FROM "__outbox" AS t WHERE t.id = d.event_id AND (t.dead OR dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed')) IS NULL

-- record: recorded_events_after
SELECT event_id FROM "__afterword_deliveries" d WHERE event_id > ?1 AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?2 UNION ALL SELECT -4450840375673487157 AS sink_id) ORDER BY event_id LIMIT 4096

-- parking: parked_keys
SELECT k.c0, k.c1 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) k WHERE (SELECT t.event_id FROM "__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c1 AND k.c1 AND t.sink_id BETWEEN k.c0 AND k.c0 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) IS NOT NULL OR k.c2 = 1 AND (SELECT 1 FROM "__afterword_deliveries" AS b WHERE b.key_hash BETWEEN k.c1 AND k.c1 AND b.sink_id BETWEEN k.c0 AND k.c0 AND b.state = 'dead' AND b.event_id + 0 < 9223372036854775807 ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL

-- parking: check_sinks
SELECT s.sink_id, coalesce((SELECT d.due_ms FROM "__afterword_deliveries" d WHERE d.sink_id = s.sink_id AND d.due_ms IS NOT NULL ORDER BY d.due_ms LIMIT 1), CASE WHEN s.dead_blocks THEN CASE WHEN (SELECT 1 FROM "__afterword_deliveries" d WHERE d.sink_id = s.sink_id AND d.state = 'dead' LIMIT 1) IS NOT NULL THEN 9223372036854775807 END END), s.retried_ms, s.paused_ms FROM "__afterword_sinks" s WHERE s.outbox = ?1

-- parking: due_queue_heads
SELECT k.event_id, k.key_hash, k.attempts, k.failures, k.backoff_ms, k.replayed_ms, k.due_ms FROM "__afterword_deliveries" AS k WHERE sink_id = 5 AND due_ms BETWEEN ?1 AND ?2 AND substring(?3, CAST(key_hash & 63 AS integer) + 1, 1) = '1' AND key_hash NOT IN (SELECT c0 FROM (SELECT value ->> 0 AS c0, key + 1 AS n FROM json_each(?4) LIMIT -1 OFFSET 0) x) AND event_id + 0 = (SELECT t.event_id FROM "__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.key_hash AND k.key_hash AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) AND NOT ((SELECT 1 FROM "__afterword_deliveries" AS b WHERE b.key_hash BETWEEN k.key_hash AND k.key_hash AND b.sink_id BETWEEN 5 AND 5 AND b.state = 'dead' AND b.event_id + 0 < k.event_id ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL) ORDER BY due_ms, event_id LIMIT ?5

-- parking: queue_ends
SELECT k.c0, coalesce((SELECT t.event_id FROM "__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c0 AND k.c0 AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET ?1), 9223372036854775807) FROM (SELECT value ->> 0 AS c0, key + 1 AS n FROM json_each(?2) LIMIT -1 OFFSET 0) k

-- parking: queues
SELECT t.event_id, t.key_hash, t.attempts, t.failures, t.backoff_ms, t.replayed_ms, t.due_ms FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) g CROSS JOIN "__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id <= g.c1 AND t.state = 'waiting' AND NOT ((SELECT 1 FROM "__afterword_deliveries" AS b WHERE b.key_hash BETWEEN t.key_hash AND t.key_hash AND b.sink_id BETWEEN 5 AND 5 AND b.state = 'dead' AND b.event_id + 0 < t.event_id ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL)

-- parking: queue_ends_behind_replays
SELECT k.c0, coalesce((SELECT t.event_id FROM "__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c0 AND k.c0 AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' AND (t.replayed_ms IS NULL OR t.failures > 0) ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET ?1), 9223372036854775807) FROM (SELECT value ->> 0 AS c0, key + 1 AS n FROM json_each(?2) LIMIT -1 OFFSET 0) k

-- parking: queues_behind_replays
SELECT t.event_id, t.key_hash, t.attempts, t.failures, t.backoff_ms, t.replayed_ms, t.due_ms FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) g CROSS JOIN "__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id <= g.c1 AND t.state = 'waiting' AND (t.replayed_ms IS NULL OR t.failures > 0)

-- parking: next_due_time
SELECT due_ms FROM "__afterword_deliveries" WHERE sink_id = 5 AND due_ms > ?1 ORDER BY due_ms LIMIT 1

-- parking: make_queue_heads_due
UPDATE "__afterword_deliveries" AS d SET due_ms = 0 WHERE event_id IN (SELECT (SELECT t.event_id FROM "__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c0 AND k.c0 AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) FROM (SELECT value ->> 0 AS c0, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) k WHERE NOT ((SELECT 1 FROM "__afterword_deliveries" AS b WHERE b.key_hash BETWEEN k.c0 AND k.c0 AND b.sink_id BETWEEN 5 AND 5 AND b.state = 'dead' AND b.event_id + 0 < (SELECT t.event_id FROM "__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c0 AND k.c0 AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL)) AND sink_id = 5 AND due_ms IS NULL

-- parking: make_queue_heads_due
UPDATE "__afterword_deliveries" AS d SET due_ms = 0 WHERE event_id IN (SELECT (SELECT t.event_id FROM "__afterword_deliveries" AS t WHERE t.key_hash BETWEEN k.c0 AND k.c0 AND t.sink_id BETWEEN 5 AND 5 AND t.state = 'waiting' ORDER BY t.key_hash, t.sink_id, t.event_id LIMIT 1 OFFSET 0) FROM (SELECT DISTINCT key_hash AS c0 FROM "__afterword_deliveries" WHERE sink_id = 5 AND state = 'waiting') k WHERE NOT (1 = 0)) AND sink_id = 5 AND due_ms IS NULL

-- parking: recheck_holds
UPDATE "__afterword_deliveries" AS d SET due_ms = 0 WHERE d.event_id IN (SELECT value FROM json_each(?1)) AND d.due_ms + 0 = 9223372036854775807 AND (SELECT 1 FROM "__outbox" AS t WHERE t.id = d.event_id AND t.state = 'pending_hold') IS NULL

-- supersessions: keys_with_dead_letters
SELECT t.key_hash FROM "__afterword_deliveries" AS t WHERE t.state = 'dead' AND t.sink_id + 0 = 5 LIMIT 100

-- supersessions: keys_with_dead_letters
SELECT t.key_hash FROM "__afterword_deliveries" AS t WHERE t.sink_id = 5 AND t.due_ms IS NOT NULL AND t.replayed_ms IS NOT NULL LIMIT 100

-- supersessions: supersedable_by_key
SELECT t.event_id, t.key_hash, t.uncovered FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) g CROSS JOIN "__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id < g.c1 AND t.state = 'dead' AND coalesce(t.uncovered, '') <> '[]'

-- supersessions: supersedable_by_key
SELECT t.event_id, t.key_hash, t.uncovered FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) g CROSS JOIN "__afterword_deliveries" AS t WHERE t.key_hash = g.c0 AND t.sink_id = 5 AND t.event_id < g.c1 AND t.state = 'waiting' AND t.replayed_ms IS NOT NULL AND coalesce(t.uncovered, '') <> '[]'

-- supersessions: supersede_all_dead_letters
UPDATE "__afterword_deliveries" AS d SET uncovered = '[]' WHERE (d.state = 'dead' AND coalesce(d.uncovered, '') <> '[]' OR d.state = 'waiting' AND d.replayed_ms IS NOT NULL AND coalesce(d.uncovered, '') <> '[]') AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?1 UNION ALL SELECT -4450840375673487157 AS sink_id)

-- supersessions: store_uncovered
UPDATE "__afterword_deliveries" AS d SET uncovered = ?1 WHERE d.event_id IN (SELECT value FROM json_each(?2)) AND d.sink_id + 0 = 5

-- supersessions: later_events
SELECT event_id, uncovered, tracked, replays_whole FROM "__afterword_deliveries" AS d WHERE d.event_id IN (SELECT value FROM json_each(?1)) AND d.sink_id + 0 = 5

-- sinks: registered_sinks
SELECT sink_id, deployment, name, state = 'active', dead_blocks, reads_rows, slot, added_ms, first_id, paused_ms, paused_by, stopped FROM "__afterword_sinks" AS t WHERE t.outbox = ?1 ORDER BY deployment, name

-- sinks: sink_presence
SELECT sink_id, deployment, t.state = 'active' AND NOT EXISTS (SELECT 1 FROM "__afterword_leases" l WHERE l.sink_id = t.sink_id AND l.expires_ms > CAST(unixepoch('subsec') * 1000 AS INTEGER)), (CAST(unixepoch('subsec') * 1000 AS INTEGER)) - unserved_ms FROM "__afterword_sinks" AS t WHERE t.outbox = ?1 AND t.state = 'active'

-- sinks: lock_sinks
SELECT sink_id, paused_ms FROM "__afterword_sinks" t WHERE outbox = ?1 ORDER BY sink_id

-- sinks: lock_active_sinks
SELECT sink_id, paused_ms FROM "__afterword_sinks" t WHERE sink_id IN (SELECT value FROM json_each(?1)) AND state = 'active' ORDER BY sink_id

-- sinks: register_sink
INSERT INTO "__afterword_sinks" (sink_id, outbox, deployment, name, state, dead_blocks, reads_rows) VALUES (5, ?1, ?2, ?3, 'active', TRUE, FALSE) ON CONFLICT (sink_id) DO UPDATE SET state = 'active', dead_blocks = TRUE, reads_rows = FALSE

-- sinks: mark_added
UPDATE "__afterword_sinks" SET added_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER), first_id = NULL WHERE sink_id = 5

-- sinks: assign_slot
UPDATE "__afterword_sinks" SET slot = 0, first_id = 1 WHERE sink_id = 5

-- sinks: announcements
SELECT subscription FROM "__afterword_sinks" WHERE sink_id = 5

-- sinks: mark_unserved
UPDATE "__afterword_sinks" SET unserved_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER) WHERE sink_id IN (SELECT value FROM json_each(?1)) AND unserved_ms IS NULL

-- sinks: store_announcement
UPDATE "__afterword_sinks" SET emitting = ?1, announced_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER) WHERE outbox = ?2 AND deployment = ?3

-- sinks: mark_retiring
UPDATE "__afterword_sinks" AS t SET state = 'retiring', paused_ms = NULL, paused_by = NULL, stopped = FALSE WHERE sink_id = 5 AND t.state = 'active' AND NOT EXISTS (SELECT 1 FROM "__afterword_leases" l WHERE l.sink_id = t.sink_id AND l.expires_ms > CAST(unixepoch('subsec') * 1000 AS INTEGER))

-- sinks: mark_retired
UPDATE "__afterword_sinks" SET state = 'retired' WHERE state = 'retiring' AND sink_id IN (SELECT value FROM json_each(?1))

-- sinks: retiring_or_removable_sinks
SELECT sink_id FROM "__afterword_sinks" AS t WHERE t.outbox = ?1 AND (t.state = 'retiring' OR CASE WHEN t.state = 'retired' AND (SELECT 1 FROM "__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id AND d.state = 'dead' LIMIT 1) IS NULL THEN (SELECT 1 FROM "__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id OR d.sink_id + 0 = -4450840375673487157 AND substring(d.finished, CAST(t.slot AS integer) + 1, 1) = '1' LIMIT 1) ELSE 1 END IS NULL)

-- sinks: delete_removable_sinks
DELETE FROM "__afterword_sinks" AS t WHERE CASE WHEN t.state = 'retired' AND (SELECT 1 FROM "__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id AND d.state = 'dead' LIMIT 1) IS NULL THEN (SELECT 1 FROM "__afterword_deliveries" d WHERE d.sink_id + 0 = t.sink_id OR d.sink_id + 0 = -4450840375673487157 AND substring(d.finished, CAST(t.slot AS integer) + 1, 1) = '1' LIMIT 1) ELSE 1 END IS NULL AND sink_id IN (SELECT value FROM json_each(?1))

-- leases: subscribers
SELECT l.lease_id, l.instance_id, l.shards, l.expires_ms - (CAST(unixepoch('subsec') * 1000 AS INTEGER)), (CAST(unixepoch('subsec') * 1000 AS INTEGER)) - s.announced_ms, s.sink_id, l.leaving, l.subscription, s.subscription, s.emitting, s.paused_ms FROM "__afterword_sinks" s LEFT JOIN "__afterword_leases" l ON l.sink_id = s.sink_id WHERE s.sink_id IN (SELECT value FROM json_each(?1))

-- leases: live_leases
SELECT sink_id, instance_id, shards, instance FROM "__afterword_leases" WHERE expires_ms > CAST(unixepoch('subsec') * 1000 AS INTEGER) AND sink_id IN (SELECT sink_id FROM "__afterword_sinks" AS t WHERE t.outbox = ?1) ORDER BY instance, instance_id

-- leases: leased_shards
SELECT sink_id, lease_id, shards FROM "__afterword_leases" WHERE sink_id IN (SELECT value FROM json_each(?1))

-- leases: lock_leases
SELECT sink_id, lease_id FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) k CROSS JOIN "__afterword_leases" t WHERE t.sink_id = k.c0 AND t.lease_id = k.c1 ORDER BY sink_id, lease_id

-- leases: store_leases
INSERT INTO "__afterword_leases" (sink_id, lease_id, shards, leaving, subscription, instance_id, instance, expires_ms) SELECT c0, c1, c2, c3 = 1, c4, ?2, ?3, CAST(unixepoch('subsec') * 1000 AS INTEGER) + 10000 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, value ->> 3 AS c3, value ->> 4 AS c4, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT (sink_id, lease_id) DO UPDATE SET shards = excluded.shards, leaving = excluded.leaving, expires_ms = excluded.expires_ms

-- leases: lock_all_leases
SELECT sink_id, lease_id FROM "__afterword_leases" t WHERE sink_id IN (SELECT sink_id FROM "__afterword_sinks" s WHERE s.outbox = ?1) ORDER BY sink_id, lease_id

-- leases: evict_leases
DELETE FROM "__afterword_leases" WHERE sink_id IN (SELECT value FROM json_each(?1)) AND lease_id NOT IN (SELECT c0 FROM (SELECT value ->> 0 AS c0, key + 1 AS n FROM json_each(?2) LIMIT -1 OFFSET 0) x) AND (expires_ms <= CAST(unixepoch('subsec') * 1000 AS INTEGER) OR instance_id IN (SELECT value FROM json_each(?3)))

-- leases: delete_leases
DELETE FROM "__afterword_leases" WHERE sink_id IN (SELECT value FROM json_each(?1)) AND lease_id IN (SELECT value FROM json_each(?2))

-- leases: delete_leases_of_sink
DELETE FROM "__afterword_leases" WHERE sink_id = 5

-- controls: pause_sink
UPDATE "__afterword_sinks" SET paused_ms = coalesce(paused_ms, CAST(unixepoch('subsec') * 1000 AS INTEGER)), paused_by = ?1 WHERE sink_id = 5

-- controls: pause_running_sink
UPDATE "__afterword_sinks" SET paused_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER), paused_by = ?1 WHERE sink_id = 5 AND paused_ms IS NULL

-- controls: resume_sink
UPDATE "__afterword_sinks" SET paused_ms = NULL, paused_by = NULL, stopped = FALSE WHERE sink_id = 5 AND paused_by = ?1

-- controls: confirm_pause
UPDATE "__afterword_sinks" SET stopped = TRUE WHERE sink_id = 5 AND paused_ms = ?1

-- controls: mark_retried
UPDATE "__afterword_sinks" SET retried_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER) WHERE sink_id = 5

-- controls: backing_off
SELECT event_id FROM "__afterword_deliveries" AS d WHERE event_id > ?1 AND sink_id + 0 = 5 AND due_ms + 0 > ?2 AND due_ms + 0 < 9223372036854775807 AND failures > 0 ORDER BY event_id LIMIT 4096

-- controls: skip_backoff
UPDATE "__afterword_deliveries" AS d SET backoff_ms = CASE WHEN backoff_ms > due_ms - ?1 THEN backoff_ms - (due_ms - ?1) ELSE 0 END, due_ms = 1 WHERE event_id IN (SELECT value FROM json_each(?2)) AND sink_id + 0 = 5 AND due_ms + 0 > ?1 AND due_ms + 0 < 9223372036854775807

-- controls: extend_reservation
UPDATE "__afterword_sinks" SET reserved_us = CASE WHEN reserved_us - (CAST(unixepoch('subsec') * 1000 AS INTEGER)) * 1000 BETWEEN 0 AND ?2 THEN reserved_us ELSE (CAST(unixepoch('subsec') * 1000 AS INTEGER)) * 1000 END + ?1 WHERE sink_id = 5

-- controls: reserved_for
SELECT reserved_us - (CAST(unixepoch('subsec') * 1000 AS INTEGER)) * 1000 FROM "__afterword_sinks" WHERE sink_id = 5

-- dispositions: insert_dispositions
INSERT INTO "__afterword_dispositions" (capture, bucket, recorded_ms, nonce, discarded_by, entries) SELECT -4450840375673487157, c0, CAST(unixepoch('subsec') * 1000 AS INTEGER), ?1, ?2, c1 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?3) LIMIT -1 OFFSET 0) m

-- dispositions: dispositions_in
SELECT bucket, recorded_ms, discarded_by, entries FROM "__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket IN (SELECT value FROM json_each(?1)) AND discarded_by IS NOT NULL ORDER BY bucket, recorded_ms

-- dispositions: last_discarded_bucket
SELECT bucket FROM "__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket >= ?1 AND discarded_by IS NOT NULL ORDER BY capture DESC, bucket DESC LIMIT 1

-- dispositions: first_bucket
SELECT bucket FROM "__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND bucket >= ?1 ORDER BY capture, bucket LIMIT 1

-- dispositions: empty_buckets
SELECT k.c0 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) k WHERE (SELECT 1 FROM "__afterword_dispositions" p WHERE p.capture = -4450840375673487157 AND p.bucket = k.c0 LIMIT 1) IS NOT NULL AND (SELECT 1 FROM "__outbox" AS t WHERE t.id BETWEEN k.c1 AND k.c2 ORDER BY t.id LIMIT 1) IS NULL

-- dispositions: delete_dispositions
DELETE FROM "__afterword_dispositions" WHERE capture = -4450840375673487157 AND bucket IN (SELECT value FROM json_each(?1)) AND recorded_ms < (CAST(unixepoch('subsec') * 1000 AS INTEGER)) - 10000

-- admin: backlog
WITH held AS MATERIALIZED (SELECT key_hash AS c0 FROM "__afterword_deliveries" r WHERE sink_id = 5 AND due_ms = 9223372036854775807) SELECT b.events, (SELECT t.created_at FROM "__outbox" t WHERE t.id = b.oldest), b.oldest, (SELECT count(*) FROM "__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "__outbox" t WHERE t.id = r.event_id AND (CAST(t."tenant" AS text) = ?1 AND CAST(t."tenant" AS text) = ?1 COLLATE BINARY)) IS NOT NULL), (SELECT count(*) FROM "__afterword_deliveries" r WHERE sink_id = 5 AND state = 'dead' AND (SELECT 1 FROM "__outbox" t WHERE t.id = r.event_id AND (CAST(t."tenant" AS text) = ?1 AND CAST(t."tenant" AS text) = ?1 COLLATE BINARY)) IS NOT NULL), (SELECT error FROM "__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "__outbox" t WHERE t.id = r.event_id AND (CAST(t."tenant" AS text) = ?1 AND CAST(t."tenant" AS text) = ?1 COLLATE BINARY)) IS NOT NULL ORDER BY failures DESC LIMIT 1) FROM (SELECT count(*) AS events, min(t.id) AS oldest FROM "__outbox" AS t WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND NOT (coalesce(t.state, '') = 'pending_hold') AND CASE WHEN (SELECT 1 FROM "__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5) IS NULL THEN CASE WHEN (SELECT 1 FROM "__afterword_deliveries" f WHERE f.event_id = t.id AND f.sink_id = -4450840375673487157 AND substring(f.finished, CAST((SELECT slot FROM "__afterword_sinks" WHERE sink_id = 5) AS integer) + 1, 1) = '1') IS NOT NULL THEN 0 ELSE 1 END ELSE (SELECT 1 FROM "__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state = 'waiting' AND d.key_hash NOT IN (SELECT c0 FROM held)) END = 1 AND (CAST(t."tenant" AS text) = ?1 AND CAST(t."tenant" AS text) = ?1 COLLATE BINARY)) b

-- admin: blocked_by_dead
SELECT count(*) FROM "__afterword_deliveries" r WHERE r.sink_id + 0 = 5 AND r.state = 'waiting' AND (SELECT 1 FROM "__afterword_deliveries" AS b WHERE b.key_hash BETWEEN r.key_hash AND r.key_hash AND b.sink_id BETWEEN 5 AND 5 AND b.state = 'dead' AND b.event_id + 0 < r.event_id ORDER BY b.key_hash, b.sink_id LIMIT 1) IS NOT NULL

-- admin: held_totals
SELECT b.events, b.sets, (SELECT t.created_at FROM "__outbox" t WHERE t.id = b.oldest) FROM (SELECT count(*) AS events, count(DISTINCT m.change_set_id) AS sets, min(CASE WHEN m.change_set_id IS NOT NULL THEN t.id END) AS oldest FROM "__outbox" AS t LEFT JOIN "__afterword_terms" m ON m.change_set_id = t.change_set_id AND m.approver_roles IS NOT NULL WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND coalesce(t.state, '') = 'pending_hold') b

-- admin: dead_groups
SELECT sink_id, coalesce(error, ''), count(*), max(event_id) FROM "__afterword_deliveries" AS r WHERE r.state = 'dead' AND sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?1) AND event_id + 0 <= ?2 GROUP BY sink_id, coalesce(error, '') ORDER BY 3 DESC, 4 DESC LIMIT 20

-- admin: unread_ids
SELECT t.id FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?3) LIMIT -1 OFFSET 0) g CROSS JOIN "__outbox" AS t WHERE t.id BETWEEN g.c0 AND g.c1 AND t.id NOT IN (SELECT c0 FROM (SELECT value ->> 0 AS c0, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) x) ORDER BY t.id LIMIT ?2

-- admin: next_ids
SELECT r.event_id FROM "__afterword_deliveries" AS r WHERE r.key_hash BETWEEN ?2 AND ?2 AND r.sink_id BETWEEN 5 AND 5 AND r.state = 'waiting' AND r.event_id > ?1 ORDER BY r.key_hash ASC, r.sink_id ASC, r.event_id ASC LIMIT 100

-- admin: filtered_rows
SELECT t."id", t."aggregate", t."op", t."payload", t."tenant", t."created_at", t."afterword_details", t.state = 'pending_hold', t.change_set_id, CASE WHEN t.op = 'compensate' THEN (SELECT c.event_id FROM "__afterword_claims" c WHERE c.compensated_by = t.id) END, CASE WHEN t.op = 'compensate' THEN (SELECT c.op FROM "__afterword_claims" c WHERE c.compensated_by = t.id) END FROM "__outbox" t WHERE t.id < ?1 AND t.dispatched_at IS NULL AND (t.dead OR (SELECT 1 FROM "__afterword_deliveries" d WHERE d.event_id = t.id AND d.state = 'dead' LIMIT 1) IS NOT NULL) ORDER BY t.id DESC LIMIT ?2

-- admin: event_progress
SELECT t.id, t.dispatched_at, t.attempts, t.dead, coalesce(t.state, '') = 'pending_hold', coalesce(t.state, '') = 'suppressed', (SELECT compensated_by FROM "__afterword_claims" c WHERE c.event_id = t.id) IS NOT NULL, t.dispatched_at IS NOT NULL FROM "__outbox" AS t WHERE t.id IN (SELECT value FROM json_each(?1)) ORDER BY t.id

-- admin: full_delivery_rows
SELECT event_id, sink_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error, finished FROM "__afterword_deliveries" d WHERE d.event_id IN (SELECT value FROM json_each(?1)) AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?2 UNION ALL SELECT -4450840375673487157 AS sink_id)

-- admin: mark_replayed
UPDATE "__afterword_deliveries" AS d SET replayed_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER), replays_whole = TRUE WHERE event_id IN (SELECT value FROM json_each(?1)) AND sink_id = 5

-- admin: orphans
SELECT event_id, key_hash FROM "__afterword_deliveries" AS d WHERE d.state = 'dead' AND d.sink_id + 0 = 5 AND coalesce(d.error, '') = ?1 AND (SELECT 1 FROM "__outbox" AS t WHERE t.id = d.event_id) IS NULL

-- admin: delete_deliveries
DELETE FROM "__afterword_deliveries" AS d WHERE d.event_id IN (SELECT value FROM json_each(?1)) AND d.sink_id + 0 = 5

-- admin: accepted_orphans
SELECT d.event_id FROM "__afterword_deliveries" d WHERE d.state = 'accepted' AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?1 UNION ALL SELECT -4450840375673487157 AS sink_id) AND (SELECT 1 FROM "__outbox" AS t WHERE t.id = d.event_id) IS NULL LIMIT 9

-- admin: delete_accepted_orphans
DELETE FROM "__afterword_deliveries" AS d WHERE d.event_id IN (SELECT value FROM json_each(?1)) AND d.state = 'accepted' AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?2 UNION ALL SELECT -4450840375673487157 AS sink_id) AND (SELECT 1 FROM "__outbox" AS t WHERE t.id = d.event_id) IS NULL

-- admin: reopen_events
UPDATE "__outbox" AS t SET dispatched_at = NULL, dead = FALSE WHERE t.id IN (SELECT value FROM json_each(?1))

-- epochs: identify
SELECT <server>, <epochs>, <table>, <last_id>, CAST(unixepoch('subsec') * 1000 AS INTEGER)

-- epochs: observe
SELECT <server>, <epochs>, <table>, <started_at>, <last_id>, CAST(unixepoch('subsec') * 1000 AS INTEGER), e.epoch, e.server, e.origin, e.table_id, e.id_column, e.recorded_id, e.recorded_ms, e.fingerprint, e.error, (SELECT 1 FROM "__outbox" AS t WHERE t.id = e.recorded_id AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' LIMIT 1), <row_security_fix> FROM "__afterword_epochs" e WHERE name = '__outbox' AND e.epoch = (SELECT max(epoch) FROM "__afterword_epochs" WHERE name = '__outbox')

-- epochs: list_epochs
SELECT epoch, began_ms, after_id, max_id, lost_id, diverged, error FROM "__afterword_epochs" WHERE name = '__outbox' ORDER BY epoch

-- epochs: lock_epochs
SELECT 1 FROM "__afterword_epochs" t WHERE name = '__outbox' ORDER BY epoch

-- epochs: highest_id_below
SELECT t."id" FROM "__outbox" t WHERE t."id" < ?1 ORDER BY t."id" DESC LIMIT 1

-- epochs: insert_epoch
INSERT INTO "__afterword_epochs" (name, server, origin, table_id, id_column, epoch, began_ms, after_id, max_id, recorded_id, recorded_ms, lost_id, fingerprint, diverged) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, NULL, NULL, FALSE) ON CONFLICT DO NOTHING

-- epochs: update_epoch
UPDATE "__afterword_epochs" SET server = ?1, recorded_ms = ?2 WHERE name = '__outbox' AND epoch = ?3

-- epochs: raise_recorded_id
UPDATE "__afterword_epochs" SET recorded_id = ?2, recorded_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER), fingerprint = ?3 WHERE name = '__outbox' AND epoch = ?1 AND recorded_id < ?2

-- epochs: first_id_above_generator
SELECT t."id" FROM "__outbox" t WHERE t."id" > <last_id> AND t."id" <= ?1 ORDER BY t."id" LIMIT 1

-- epochs: first_new_id
SELECT t.id FROM "__outbox" AS t WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.id > ?1 AND (t."created_at" IS NULL OR NOT (afterword_instant(t."created_at") < afterword_instant(?2))) ORDER BY t.id LIMIT 1

-- epochs: highest_old_id
SELECT t."id" FROM "__outbox" t WHERE t.id < ?1 AND NOT (dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.id > ?2 AND (t."created_at" IS NULL OR NOT (afterword_instant(t."created_at") < afterword_instant(?3)))) ORDER BY t."id" DESC LIMIT 1

-- epochs: first_restarted_id
SELECT t.id FROM "__outbox" AS t WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND t.id <= ?1 AND NOT (afterword_instant(t."created_at") < afterword_instant(?2)) AND afterword_instant(t."created_at") < afterword_instant(?3) ORDER BY t.id LIMIT 1

-- epochs: count_rows_to_move
SELECT count(*) FROM "__outbox" AS t WHERE dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (t.id > ?1 OR t."id" <= ?2)

-- epochs: lock_rows_to_move
SELECT t.id FROM "__outbox" AS t WHERE t.id > ?1 AND t.id < ?2 AND dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' AND (t.id > ?3 OR t."id" <= ?4) ORDER BY t.id LIMIT 4096

-- epochs: move_rows
UPDATE "__outbox" AS t SET id = m.c1 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE t.id = m.c0

-- epochs: move_rows
UPDATE "__afterword_claims" AS t SET compensated_by = m.c1 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE t.compensated_by = m.c0

-- epochs: fingerprint_cells
SELECT t."created_at" FROM "__outbox" AS t WHERE t.id = ?1

-- epochs: is_first_row_pending
SELECT dispatched_at IS NULL AND NOT dead AND coalesce(t.state, '') <> 'suppressed' FROM "__outbox" AS t WHERE t.id IS NOT NULL ORDER BY t.id LIMIT 1

-- epochs: any_delivery
SELECT 1 FROM "__afterword_deliveries" d WHERE d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?1 UNION ALL SELECT -4450840375673487157 AS sink_id) LIMIT 1

-- epochs: delete_stale_deliveries
DELETE FROM "__afterword_deliveries" AS d WHERE d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?1 UNION ALL SELECT -4450840375673487157 AS sink_id) AND (d.event_id <= ?2 OR (SELECT 1 FROM "__outbox" AS t WHERE t.id = d.event_id) IS NULL)

-- relay: unread_from
SELECT t."afterword_order", NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, t."id", t."aggregate", t."aggregate", t."op" FROM "events" AS t WHERE t."afterword_order" >= ?1 AND t."published_at" IS NULL AND (SELECT coalesce(sum(CASE WHEN d.sink_id = -7842489710974885609 THEN 2 ELSE 1 END), 0) FROM "__afterword_deliveries" AS d WHERE d.event_id = t."afterword_order" AND (d.sink_id + 0 IN (5, 6) OR d.sink_id + 0 = -7842489710974885609 AND d.finished LIKE '1_1%')) < 2 ORDER BY t."afterword_order" LIMIT ?2

-- relay: mark_dispatched
UPDATE "events" AS t SET "published_at" = strftime('%Y-%m-%dT%H:%M:%fZ', 'now') WHERE t."afterword_order" IN (SELECT value FROM json_each(?1)) AND t."published_at" IS NULL

-- relay: any_still_pending
SELECT 1 FROM "events" AS t WHERE t."afterword_order" IN (SELECT value FROM json_each(?1)) AND t."published_at" IS NULL LIMIT 1

-- relay: reopen_events
UPDATE "events" AS t SET "published_at" = NULL WHERE t."afterword_order" IN (SELECT value FROM json_each(?1))

-- relay: arrivals
SELECT arrivals FROM "__afterword_relays" AS r WHERE r.name = 'app.events'

-- relay: set_arrivals
UPDATE "__afterword_relays" AS r SET arrivals = ?1 WHERE r.name = 'app.events'

-- relay: unnumbered_keys
SELECT t."id" FROM "events" AS t WHERE "afterword_order" IS NULL AND "published_at" IS NULL ORDER BY t."id" LIMIT 8192

-- relay: last_number
SELECT numbered FROM "__afterword_relays" AS r WHERE r.name = 'app.events'

-- relay: lock_last_number
UPDATE "__afterword_relays" AS r SET numbered = r.numbered WHERE r.name = 'app.events' AND r.numbered = ?1

-- relay: assign_numbers
UPDATE "events" AS t SET "afterword_order" = (SELECT numbered FROM "__afterword_relays" AS r WHERE r.name = 'app.events') + m.n FROM (SELECT value ->> 0 AS c0, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE t."id" = m.c0

-- relay: advance_last_number
UPDATE "__afterword_relays" AS r SET numbered = coalesce((SELECT max("afterword_order") FROM "events" WHERE "afterword_order" > r.numbered), r.numbered) WHERE r.name = 'app.events'

-- relay: relay_markers
SELECT name, marker FROM "__afterword_relays"

-- relay with random ids: unnumbered_keys_by_creation
SELECT w.c0 FROM (SELECT u.*, max(CASE WHEN arrival > 0 THEN 0 ELSE 1 END) OVER (PARTITION BY key_hash, is_new) AS needs_time FROM (SELECT t."id" AS c0, 0 AS arrival, CASE WHEN 0 = 0 THEN 0 ELSE 1 END AS is_new, t."created_at" AS created, CAST(t."aggregate" AS text) AS key_hash FROM "events" AS t WHERE 1 = 1 AND 1 = 1) u) w ORDER BY is_new, CASE WHEN needs_time = 0 THEN arrival END, created, arrival LIMIT 8192

-- relay with random ids: failing_row
SELECT w.c0 FROM (SELECT c0, arrival, created, CASE WHEN arrival > 0 THEN 0 ELSE 1 END AS lacks_arrival, max(CASE WHEN arrival > 0 THEN 0 ELSE 1 END) OVER (PARTITION BY key_hash, is_new) AS needs_time, count(*) OVER (PARTITION BY key_hash, is_new) AS row_count, count(*) OVER (PARTITION BY key_hash, is_new, created) AS ties, max(arrival) OVER (PARTITION BY key_hash, is_new ORDER BY created, arrival ROWS UNBOUNDED PRECEDING) AS highest_arrival FROM (SELECT t."aggregate" AS c0, 0 AS arrival, CASE WHEN 0 = 0 THEN 0 ELSE 1 END AS is_new, t."created_at" AS created, CAST(t."aggregate" AS text) AS key_hash FROM "events" AS t WHERE 1 = 1 AND 1 = 1) u) w WHERE lacks_arrival = 1 AND ties > 1 OR needs_time = 1 AND (created IS NULL AND row_count > 1 OR arrival < highest_arrival) LIMIT 1

-- leadership: insert_slot_if_missing
INSERT INTO "__afterword_logs" (slot, deployment, lease_id, instance_id, instance, expires_ms) VALUES ('afterword', '', 0, 0, '', 0) ON CONFLICT DO NOTHING

-- leadership: leader
SELECT instance_id, expires_ms > CAST(unixepoch('subsec') * 1000 AS INTEGER), deployment, instance, bookmark, trouble, requests FROM "__afterword_logs" WHERE slot = 'afterword'

-- leadership: check_leadership
SELECT 1 FROM "__afterword_logs" WHERE slot = 'afterword' AND lease_id = ?1

-- leadership: renew_leadership
UPDATE "__afterword_logs" SET expires_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER) + 10000 WHERE slot = 'afterword' AND lease_id = ?1

-- leadership: acquire_leadership
UPDATE "__afterword_logs" SET deployment = '', lease_id = ?1, instance_id = ?2, instance = ?3, expires_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER) + 10000 WHERE slot = 'afterword' AND (1 = 0 OR deployment = '' AND (expires_ms <= CAST(unixepoch('subsec') * 1000 AS INTEGER) OR instance_id IN (SELECT value FROM json_each(?4))))

-- leadership: resign_leadership
UPDATE "__afterword_logs" SET lease_id = 0, expires_ms = 0 WHERE slot = 'afterword' AND lease_id = ?1

-- leadership: end_expired_leadership
UPDATE "__afterword_logs" SET lease_id = 0 WHERE slot = 'afterword' AND expires_ms <= CAST(unixepoch('subsec') * 1000 AS INTEGER)

-- checkpoints: store_checkpoint
UPDATE "__afterword_logs" SET bookmark = coalesce(?1, bookmark), partitions = coalesce(?2, partitions), trouble = ?3, cursors = ?4, buffered = ?5, expires_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER) + 10000 WHERE slot = 'afterword' AND lease_id = ?6

-- checkpoints: buffered_events
SELECT buffered FROM "__afterword_logs" WHERE slot = 'afterword' AND expires_ms > CAST(unixepoch('subsec') * 1000 AS INTEGER)

-- checkpoints: store_first_checkpoint
UPDATE "__afterword_logs" SET bookmark = ?1, deployment = ?2 WHERE slot = 'afterword' AND bookmark IS NULL

-- checkpoints: slot_column
SELECT cursors FROM "__afterword_logs" WHERE slot = 'afterword'

-- checkpoints: amend_checkpoint
UPDATE "__afterword_logs" SET bookmark = ?1 WHERE slot = 'afterword' AND lease_id = 0 AND bookmark = ?2

-- checkpoints: replace_checkpoint
UPDATE "__afterword_logs" SET bookmark = ?1, partitions = NULL, trouble = NULL, requests = NULL WHERE slot = 'afterword'

-- checkpoints: lock_snapshot_requests
SELECT requests FROM "__afterword_logs" t WHERE slot = 'afterword' AND bookmark IS NOT NULL

-- checkpoints: store_snapshot_requests
UPDATE "__afterword_logs" SET requests = ?1 WHERE slot = 'afterword'

-- journal: insert_block_part
INSERT INTO "__afterword_journal" (capture, last_id, part, first_id, created_at, kept_ms, events) SELECT c0, c1, c2, c3, c4, c5, c6 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, value ->> 3 AS c3, value ->> 4 AS c4, value ->> 5 AS c5, value ->> 6 AS c6, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT DO NOTHING

-- journal: block_parts
SELECT first_id, last_id, events FROM "__afterword_journal" t WHERE capture = 3 AND last_id = (SELECT last_id FROM "__afterword_journal" b WHERE capture = 3 AND last_id >= ?1 AND kept_ms IS NOT NULL ORDER BY capture, last_id, part LIMIT 1) ORDER BY part

-- journal: block_time
SELECT b.created_at FROM "__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= ?1 ORDER BY capture, last_id, part LIMIT 1

-- journal: listed_blocks
SELECT first_id, last_id, kept_ms FROM "__afterword_journal" t WHERE capture = -3265937679168596351 AND last_id <= coalesce((SELECT last_id FROM "__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= ?1 ORDER BY capture, last_id, part LIMIT 1), ?2) AND first_id < ?2 AND part = 0 AND (kept_ms >= ?3 OR last_id + 0 >= ?4) ORDER BY capture DESC, last_id DESC LIMIT 100

-- journal: empty_buckets
SELECT k.c0 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) k WHERE (SELECT 1 FROM "__afterword_dispositions" p WHERE p.capture = -3265937679168596351 AND p.bucket = k.c0 LIMIT 1) IS NOT NULL AND (SELECT 1 FROM "__afterword_spool" AS t WHERE t.id BETWEEN k.c1 AND k.c2 ORDER BY t.id LIMIT 1) IS NULL AND coalesce((SELECT b.first_id FROM "__afterword_journal" b WHERE b.capture = -3265937679168596351 AND b.last_id >= k.c1 ORDER BY b.capture, b.last_id LIMIT 1), 9223372036854775807) > k.c2

-- journal: event_schemas
SELECT id, definition FROM "__afterword_event_schemas" WHERE id IN (SELECT value FROM json_each(?1))

-- journal: max_journal_id
SELECT last_id FROM "__afterword_journal" b WHERE capture = -3265937679168596351 ORDER BY capture DESC, last_id DESC LIMIT 1

-- journal: prunable_blocks
SELECT last_id, kept_ms FROM "__afterword_journal" b WHERE capture = -3265937679168596351 AND last_id >= ?1 AND last_id < ?2 AND kept_ms IS NULL AND (first_id < last_id OR (SELECT 1 FROM "__afterword_spool" t WHERE t.id = b.last_id) IS NULL) ORDER BY capture, last_id LIMIT 100

-- journal: delete_blocks
DELETE FROM "__afterword_journal" WHERE capture = -3265937679168596351 AND last_id IN (SELECT value FROM json_each(?1))

-- journal: insert_event_schema
INSERT INTO "__afterword_event_schemas" (id, definition) SELECT c0, c1 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT DO NOTHING

-- retry store: insert_parked_events
INSERT INTO "__afterword_spool" (id, lsn, place, name, aggregate, op, created_at, event) SELECT c0, c1, c2, c3, c4, c5, c6, c7 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, value ->> 3 AS c3, value ->> 4 AS c4, value ->> 5 AS c5, value ->> 6 AS c6, value ->> 7 AS c7, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT DO NOTHING

-- retry store: pending_rows
SELECT t.id, t.aggregate, t.op, t.event, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM "__afterword_spool" AS t WHERE t.id IN (SELECT value FROM json_each(?1)) AND 1 = 1 ORDER BY t.id

-- retry store: forget_log_positions
UPDATE "__afterword_spool" SET lsn = 0 WHERE lsn > 0

-- retry store: parked_since
SELECT (SELECT key_hash FROM "__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state <> 'accepted' AND d.replayed_ms IS NULL), lsn, place FROM "__afterword_spool" t WHERE lsn > 0 AND lsn >= ?1 ORDER BY lsn DESC, place DESC LIMIT 100000

-- retry store: parked_from_id
SELECT key_hash, event_id FROM "__afterword_deliveries" d WHERE event_id BETWEEN ?1 AND ?2 AND sink_id + 0 = 5 AND d.state <> 'accepted' AND d.replayed_ms IS NULL

-- retry store: any_blocking_event_before
SELECT 1 FROM "__afterword_spool" t WHERE aggregate = ?1 AND id < ?2 AND (SELECT w.state FROM "__afterword_deliveries" w WHERE w.event_id = t.id AND w.sink_id = 5) IN ('waiting', 'dead') ORDER BY aggregate, id LIMIT 1

-- retry store: make_due
UPDATE "__afterword_deliveries" AS u SET due_ms = 0 WHERE event_id IN (SELECT value FROM json_each(?1)) AND sink_id + 0 = 5

-- retry store: first_dead_op
SELECT e.op FROM "__afterword_spool" e WHERE e.aggregate = ?3 AND e.id >= ?1 AND e.id < ?2 AND (SELECT x.state FROM "__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead' ORDER BY e.aggregate, e.id LIMIT 1

-- retry store: unblocked_events
WITH barriers AS MATERIALIZED (SELECT aggregate, id FROM "__afterword_spool" b WHERE op IN ('truncate', 'purge', 'resync-begin', 'resync-end') AND (SELECT w.state FROM "__afterword_deliveries" w WHERE w.event_id = b.id AND w.sink_id = 5) IN ('waiting', 'dead') AND NOT (op = 'resync-end' AND EXISTS (SELECT 1 FROM "__afterword_spool" e WHERE e.aggregate = b.aggregate AND e.id >= b.place AND e.id < b.id AND (SELECT x.state FROM "__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead'))) SELECT event_id FROM "__afterword_deliveries" d WHERE sink_id = 5 AND due_ms = 9223372036854775807 AND NOT EXISTS (SELECT 1 FROM barriers g WHERE g.id < d.event_id AND g.aggregate = (SELECT aggregate FROM "__afterword_spool" WHERE id = d.event_id)) LIMIT 100

-- retry store: supersedable_by_table
SELECT e.id FROM "__afterword_spool" e WHERE e.aggregate = ?1 AND e.id < ?2 AND (SELECT 1 FROM "__afterword_deliveries" AS t WHERE t.event_id = e.id AND t.sink_id = 5 AND (t.state = 'dead' AND coalesce(t.uncovered, '') <> '[]' OR t.state = 'waiting' AND t.replayed_ms IS NOT NULL AND coalesce(t.uncovered, '') <> '[]')) IS NOT NULL

-- retry store: delete_obsolete_deliveries
DELETE FROM "__afterword_deliveries" AS d WHERE d.event_id IN (SELECT value FROM json_each(?1)) AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?2 UNION ALL SELECT -3265937679168596351 AS sink_id) AND (d.state <> 'waiting' OR d.sink_id NOT IN (5)) AND d.state <> 'dead'

-- retry store: delete_unparked
DELETE FROM "__afterword_spool" AS t WHERE t.id IN (SELECT value FROM json_each(?1)) AND (SELECT 1 FROM "__afterword_deliveries" AS d WHERE d.event_id = t.id AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?2 UNION ALL SELECT -3265937679168596351 AS sink_id) LIMIT 1) IS NULL

-- retry store: barriers
SELECT aggregate, id FROM "__afterword_spool" b WHERE op IN ('truncate', 'purge', 'resync-begin', 'resync-end') AND (SELECT w.state FROM "__afterword_deliveries" w WHERE w.event_id = b.id AND w.sink_id = 5) IN ('waiting', 'dead') AND NOT (op = 'resync-end' AND EXISTS (SELECT 1 FROM "__afterword_spool" e WHERE e.aggregate = b.aggregate AND e.id >= b.place AND e.id < b.id AND (SELECT x.state FROM "__afterword_deliveries" x WHERE x.event_id = e.id AND x.sink_id = 5) = 'dead')) ORDER BY id

-- retry store: backlog
WITH held AS MATERIALIZED (SELECT key_hash AS c0 FROM "__afterword_deliveries" r WHERE sink_id = 5 AND due_ms = 9223372036854775807) SELECT b.events, (SELECT t.created_at FROM "__afterword_spool" t WHERE t.id = b.oldest), b.oldest, (SELECT count(*) FROM "__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "__afterword_spool" t WHERE t.id = r.event_id AND EXISTS (SELECT 1 FROM json_each(t.event) j WHERE j.key = ?1 AND j.value = ?2 ->> '$')) IS NOT NULL), (SELECT count(*) FROM "__afterword_deliveries" r WHERE sink_id = 5 AND state = 'dead' AND (SELECT 1 FROM "__afterword_spool" t WHERE t.id = r.event_id AND EXISTS (SELECT 1 FROM json_each(t.event) j WHERE j.key = ?1 AND j.value = ?2 ->> '$')) IS NOT NULL), (SELECT error FROM "__afterword_deliveries" r WHERE sink_id = 5 AND due_ms < 9223372036854775807 AND failures > 0 AND (SELECT 1 FROM "__afterword_spool" t WHERE t.id = r.event_id AND EXISTS (SELECT 1 FROM json_each(t.event) j WHERE j.key = ?1 AND j.value = ?2 ->> '$')) IS NOT NULL ORDER BY failures DESC LIMIT 1) FROM (SELECT count(*) AS events, min(t.id) AS oldest FROM "__afterword_spool" AS t WHERE 1 = 1 AND NOT (1 = 0) AND (SELECT 1 FROM "__afterword_deliveries" d WHERE d.event_id = t.id AND d.sink_id = 5 AND d.state = 'waiting') IS NOT NULL AND EXISTS (SELECT 1 FROM json_each(t.event) j WHERE j.key = ?1 AND j.value = ?2 ->> '$')) b

-- cascade indexes: insert_index_entries
INSERT INTO "__afterword_cascades" (capture, index_id, row_id, parent, cells) SELECT c0, c1, c2, c3, c4 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, value ->> 3 AS c3, value ->> 4 AS c4, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT DO NOTHING

-- cascade indexes: delete_index_entries
DELETE FROM "__afterword_cascades" WHERE capture = -3265937679168596351 AND index_id = ?1 AND row_id IN (?2)

-- cascade indexes: indexed_children
SELECT t.row_id, coalesce(t.cells, (SELECT e.cells FROM "__afterword_cascades" e WHERE e.capture = t.capture AND e.index_id = t.index_id AND e.row_id = t.row_id AND e.cells IS NOT NULL)) FROM "__afterword_cascades" AS t WHERE capture = -3265937679168596351 AND index_id = ?1 AND parent = ?2 ORDER BY t.row_id LIMIT 100

-- cascade indexes: first_index_entries
SELECT index_id, row_id FROM "__afterword_cascades" t WHERE capture = -3265937679168596351 AND index_id BETWEEN ?1 AND ?2 ORDER BY capture, index_id, row_id LIMIT 100

-- cascade indexes: delete_index_entries_through
DELETE FROM "__afterword_cascades" WHERE capture = -3265937679168596351 AND index_id = ?1 AND row_id <= ?2

-- rewrites: lock_block
SELECT kept_ms FROM "__afterword_journal" t WHERE capture = 3 AND last_id = ?1 AND part = 0

-- rewrites: update_first_part
UPDATE "__afterword_journal" SET events = ?1 WHERE capture = 3 AND last_id = ?2 AND part = 0

-- rewrites: delete_later_parts
DELETE FROM "__afterword_journal" WHERE capture = 3 AND last_id = ?1 AND part > 0

-- rewrites: parked_events_after
SELECT id, event FROM "__afterword_spool" t WHERE aggregate = ?1 AND id > ?2 ORDER BY aggregate, id LIMIT 100

-- rewrites: lock_parked_events
SELECT id, event FROM "__afterword_spool" AS t WHERE t.id IN (SELECT value FROM json_each(?1)) ORDER BY t.id

-- rewrites: update_parked_event
UPDATE "__afterword_spool" SET event = ?1 WHERE id = ?2

-- rewrites: index_entries_after
SELECT row_id, cells FROM "__afterword_cascades" t WHERE capture = -3265937679168596351 AND index_id = ?1 AND row_id > ?2 AND cells IS NOT NULL ORDER BY capture, index_id, row_id LIMIT 100

-- rewrites: update_index_entry
UPDATE "__afterword_cascades" SET cells = ?1 WHERE capture = -3265937679168596351 AND index_id = ?2 AND row_id = ?3 AND cells = ?4

-- log sets: store_sets
INSERT INTO "__afterword_log_sets" (capture, id, commit_lsn, first_event, last_event, row_count, created_us, expires_us, release_us, key_word, key_bits, state, requester, tenant, txid, tags, roles, details) SELECT c0, c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13, c14, c15, c16, c17 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, value ->> 3 AS c3, value ->> 4 AS c4, value ->> 5 AS c5, value ->> 6 AS c6, value ->> 7 AS c7, value ->> 8 AS c8, value ->> 9 AS c9, value ->> 10 AS c10, value ->> 11 AS c11, value ->> 12 AS c12, value ->> 13 AS c13, value ->> 14 AS c14, value ->> 15 AS c15, value ->> 16 AS c16, value ->> 17 AS c17, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT (capture, id) DO UPDATE SET last_event = excluded.last_event, row_count = excluded.row_count, expires_us = excluded.expires_us, release_us = excluded.release_us, state = excluded.state, tags = excluded.tags, roles = excluded.roles, details = excluded.details

-- log sets: settle_sets
UPDATE "__afterword_log_sets" SET state = ?1, release_us = NULL, settled_us = 1000 * CAST(unixepoch('subsec') * 1000 AS INTEGER) WHERE capture = -3265937679168596351 AND id IN (SELECT value FROM json_each(?2))

-- log sets: find_sets
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "__afterword_log_sets" t WHERE capture = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND ((requester = ?1 AND requester = ?1 COLLATE BINARY) OR tags LIKE '%<0b4cf541687a1148>%')) AND tags LIKE '%<0b4cf541687a1148>%' AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= ?2 THEN 'released' ELSE state END = ?3 AND id IN (SELECT owner FROM (SELECT word, owner, bits FROM "__afterword_bitmaps" WHERE kind = -3265937679168596352 AND word IN (SELECT value FROM json_each(?4)) UNION ALL SELECT key_word, id, key_bits FROM "__afterword_log_sets" WHERE key_word IN (SELECT value FROM json_each(?5)) AND capture + 0 = -3265937679168596351) w WHERE bits & ?6 <> 0) ORDER BY id + 0 DESC LIMIT ?7 OFFSET ?8

-- log sets: find_sets
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "__afterword_log_sets" t WHERE capture + 0 = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND ((requester = ?1 AND requester = ?1 COLLATE BINARY) OR tags LIKE '%<0b4cf541687a1148>%')) AND row_count >= ?2 AND row_count > 1 AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= ?3 THEN 'released' ELSE state END = ?4 ORDER BY id + 0 DESC LIMIT ?5 OFFSET ?6

-- log sets: count_sets
SELECT count(*) FROM "__afterword_log_sets" t WHERE capture = -3265937679168596351 AND (1 = 0 OR replace(roles, '<1b8abe334d67bdc1>', '') = '' OR roles IS NULL AND tenant IS NULL AND ((requester = ?1 AND requester = ?1 COLLATE BINARY) OR tags LIKE '%<0b4cf541687a1148>%')) AND CASE WHEN state IN ('held', 'partial') AND release_us IS NULL AND settled_us IS NULL AND expires_us <= ?2 THEN 'released' ELSE state END = ?3

-- log sets: set_of_commit
SELECT id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, tenant, txid, details, decisions FROM "__afterword_log_sets" WHERE commit_lsn = ?1 AND created_us = ?2 AND capture + 0 = -3265937679168596351

-- log sets: due_for_release
SELECT id FROM "__afterword_log_sets" WHERE release_us <= ?1 AND capture + 0 = -3265937679168596351 ORDER BY release_us LIMIT 100

-- log sets: held_log_totals
SELECT (SELECT CAST(sum(events) AS integer) FROM "__afterword_holds" WHERE capture = -3265937679168596351 AND outcome IS NULL), count(*), min(created_us) FROM "__afterword_log_sets" WHERE release_us = 9223372036854775807 AND capture + 0 = -3265937679168596351

-- log sets: scan_sets
SELECT id, created_us, release_us IS NULL AND coalesce(settled_us, expires_us) < ?1 AND (SELECT 1 FROM "__afterword_holds" h WHERE h.set_id = t.id LIMIT 1) IS NULL FROM "__afterword_log_sets" t WHERE capture = -3265937679168596351 AND id >= ?2 ORDER BY capture, id LIMIT 100

-- log sets: first_needed_events
SELECT min(first_event), (SELECT min(id) FROM "__afterword_holds" WHERE capture = -3265937679168596351) FROM (SELECT first_event FROM "__afterword_log_sets" WHERE capture = -3265937679168596351 ORDER BY capture, id LIMIT 100) s

-- holds: store_holds
INSERT INTO "__afterword_holds" (capture, id, set_id, events, outcome) SELECT c0, c1, c2, c3, c4 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, value ->> 3 AS c3, value ->> 4 AS c4, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT (capture, id) DO UPDATE SET outcome = excluded.outcome

-- holds: count_queued
UPDATE "__afterword_holds" SET events = events + ?1 WHERE capture = -3265937679168596351 AND id = ?2

-- holds: end_holds
UPDATE "__afterword_holds" SET outcome = 1 WHERE set_id IN (SELECT value FROM json_each(?1)) AND capture + 0 = -3265937679168596351 AND outcome + 0 IS NULL

-- holds: any_hold
SELECT id FROM "__afterword_holds" WHERE capture = -3265937679168596351 LIMIT 1

-- holds: ended_holds
SELECT id, set_id, outcome FROM "__afterword_holds" WHERE outcome IS NOT NULL AND capture + 0 = -3265937679168596351 ORDER BY id + 0 LIMIT 100

-- holds: lasting_holds
SELECT id, set_id, outcome FROM "__afterword_holds" WHERE capture = -3265937679168596351 AND id IN (SELECT value FROM json_each(?1)) AND outcome + 0 IS NULL

-- holds: delete_by_id
DELETE FROM "__afterword_holds" WHERE capture = -3265937679168596351 AND id IN (SELECT value FROM json_each(?1))

-- bitmaps: add_bits
INSERT INTO "__afterword_bitmaps" (kind, word, owner, bits) SELECT c0, c1, c2, c3 FROM (SELECT value ->> 0 AS c0, value ->> 1 AS c1, value ->> 2 AS c2, value ->> 3 AS c3, key + 1 AS n FROM json_each(?1) LIMIT -1 OFFSET 0) m WHERE 1 = 1 ON CONFLICT (kind, word, owner) DO UPDATE SET bits = "__afterword_bitmaps".bits | excluded.bits

-- bitmaps: bitmap_words
SELECT word, owner, bits FROM (SELECT word, owner, bits FROM "__afterword_bitmaps" WHERE kind = -3265937679168596350 AND word IN (SELECT value FROM json_each(?1))) w WHERE owner + 0 BETWEEN ?2 AND ?3

-- bitmaps: bitmap_words
SELECT word, owner, bits FROM (SELECT word, owner, bits FROM "__afterword_bitmaps" WHERE kind = -3265937679168596352 AND word IN (SELECT value FROM json_each(?1)) UNION ALL SELECT key_word, id, key_bits FROM "__afterword_log_sets" WHERE key_word IN (SELECT value FROM json_each(?2)) AND capture + 0 = -3265937679168596351) w WHERE owner + 0 BETWEEN ?3 AND ?4

-- bitmaps: queued_words
SELECT word, owner, bits FROM "__afterword_bitmaps" WHERE owner IN (SELECT value FROM json_each(?1)) AND kind + 0 = -3265937679168596350 AND word >= ?2 ORDER BY word LIMIT 100

-- bitmaps: delete_bitmaps
DELETE FROM "__afterword_bitmaps" WHERE owner IN (SELECT value FROM json_each(?1)) AND kind + 0 IN (-3265937679168596350, -3265937679168596349)

-- bitmaps: delete_bitmaps_between
DELETE FROM "__afterword_bitmaps" WHERE owner BETWEEN ?1 AND ?2 AND kind + 0 IN (-3265937679168596348, -3265937679168596345)

-- marks: insert_mark
INSERT INTO "__afterword_marks" (capture, id, token_hash, created_ms, purpose) VALUES (-3265937679168596351, ?1, ?2, CAST(unixepoch('subsec') * 1000 AS INTEGER), ?3)

-- marks: update_mark
UPDATE "__afterword_marks" SET purpose = ?1 WHERE capture = -3265937679168596351 AND id = ?2

-- marks: mark
SELECT id, token_hash, purpose, commit_lsn, event_id, is_applied FROM "__afterword_marks" WHERE capture = -3265937679168596351 AND id = ?1

-- marks: unsettled_undos
SELECT id, token_hash, purpose, commit_lsn, event_id, is_applied FROM "__afterword_marks" WHERE capture = -3265937679168596351 AND id >= 72057594037927936 AND NOT (is_settled)

-- marks: record_mark_read
UPDATE "__afterword_marks" SET commit_lsn = ?1, event_id = ?2 WHERE capture = -3265937679168596351 AND id = ?3 AND commit_lsn IS NULL

-- marks: set_mark_flag
UPDATE "__afterword_marks" SET is_applied = TRUE WHERE capture = -3265937679168596351 AND id = ?1 AND NOT (is_applied)

-- marks: prunable_marks
SELECT id FROM "__afterword_marks" WHERE capture = -3265937679168596351 AND (commit_lsn < ?1 OR created_ms < ?2) AND (id < 72057594037927936 OR is_settled AND coalesce(event_id, 0) <= ?3) ORDER BY capture, id LIMIT 100

-- marks: delete_restored_blocks
DELETE FROM "__afterword_journal" WHERE capture = 3265937679168596350 AND last_id BETWEEN ?1 AND ?2

-- retention: scan
SELECT t.id, (NOT t.dead AND afterword_instant(t.dispatched_at) < afterword_instant(?1) OR NOT t.dead AND t.state = 'suppressed' AND afterword_instant(t.created_at) < afterword_instant(?2)) AND (SELECT 1 FROM "change_sets" s WHERE s.id = t.change_set_id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected') IS NULL, afterword_instant(t.created_at) < afterword_instant(?3) FROM "__outbox" t WHERE t.id >= ?4 ORDER BY t.id LIMIT 100

-- retention: lock_expired
SELECT t.id FROM "__outbox" t WHERE t.id IN (SELECT value FROM json_each(?1)) AND (NOT t.dead AND afterword_instant(t.dispatched_at) < afterword_instant(?2) OR NOT t.dead AND t.state = 'suppressed' AND afterword_instant(t.created_at) < afterword_instant(?3)) AND (SELECT 1 FROM "change_sets" s WHERE s.id = t.change_set_id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected') IS NULL ORDER BY t.id

-- retention: delete_expired
DELETE FROM "__outbox" AS d WHERE id IN (SELECT value FROM json_each(?1))

-- retention: delete_expired
DELETE FROM "__afterword_deliveries" AS d WHERE event_id IN (SELECT value FROM json_each(?1)) AND state = 'accepted' AND d.sink_id + 0 IN (SELECT sink_id FROM "__afterword_sinks" WHERE outbox = ?2 UNION ALL SELECT -4450840375673487157 AS sink_id)

-- retention: delete_expired
DELETE FROM "__afterword_claims" AS d WHERE event_id IN (SELECT value FROM json_each(?1)) AND (SELECT 1 FROM "__outbox" t WHERE t.id = d.event_id) IS NULL AND (SELECT 1 FROM "__outbox" t WHERE t.id = d.compensated_by) IS NULL

-- retention: delete_expired
DELETE FROM "__afterword_claims" AS d WHERE compensated_by IN (SELECT value FROM json_each(?1)) AND (SELECT 1 FROM "__outbox" t WHERE t.id = d.event_id) IS NULL AND (SELECT 1 FROM "__outbox" t WHERE t.id = d.compensated_by) IS NULL

-- retention: scan
SELECT t.id, NOT (t.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "__afterword_terms" WHERE change_set_id = t.id), '') <> 'force-rejected') AND afterword_instant(coalesce(CASE WHEN t.state = 'undone' THEN t.reversed_at END, (SELECT decided_at FROM "__afterword_terms" WHERE change_set_id = t.id), t.undo_window_expires_at)) < afterword_instant(?1) AND (t.reversed_at IS NULL OR (SELECT 1 FROM "change_sets" s WHERE s.id + 0 < t.id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected' LIMIT 1) IS NULL) AND (SELECT 1 FROM "__outbox" e WHERE e.change_set_id = t.id LIMIT 1) IS NULL, afterword_instant(t.created_at) < afterword_instant(?2) FROM "change_sets" t WHERE t.id >= ?3 ORDER BY t.id LIMIT 100

-- retention: lock_expired
SELECT t.id FROM "change_sets" t WHERE t.id IN (SELECT value FROM json_each(?1)) AND NOT (t.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "__afterword_terms" WHERE change_set_id = t.id), '') <> 'force-rejected') AND afterword_instant(coalesce(CASE WHEN t.state = 'undone' THEN t.reversed_at END, (SELECT decided_at FROM "__afterword_terms" WHERE change_set_id = t.id), t.undo_window_expires_at)) < afterword_instant(?2) AND (t.reversed_at IS NULL OR (SELECT 1 FROM "change_sets" s WHERE s.id + 0 < t.id AND s.state IN ('held', 'partial', 'undoing') AND coalesce((SELECT decision FROM "__afterword_terms" WHERE change_set_id = s.id), '') <> 'force-rejected' LIMIT 1) IS NULL) AND (SELECT 1 FROM "__outbox" e WHERE e.change_set_id = t.id LIMIT 1) IS NULL ORDER BY t.id

-- retention: delete_expired
DELETE FROM "__afterword_reversals" WHERE delta_id IN (SELECT id FROM "change_set_deltas" WHERE change_set_id IN (SELECT value FROM json_each(?1)))

-- retention: delete_expired
DELETE FROM "change_set_deltas" AS d WHERE change_set_id IN (SELECT value FROM json_each(?1))

-- retention: delete_expired
DELETE FROM "__afterword_terms" AS d WHERE change_set_id IN (SELECT value FROM json_each(?1))

-- retention: delete_expired
DELETE FROM "change_sets" AS d WHERE id IN (SELECT value FROM json_each(?1))

-- store: format_version
SELECT max(version) FROM "__afterword_format"

-- store: started_relays
SELECT name FROM "__afterword_relays"

-- store: count_live_leases_by_source
SELECT s.outbox, count(l.lease_id) FROM "__afterword_sinks" s LEFT JOIN "__afterword_leases" l ON l.sink_id = s.sink_id AND l.expires_ms > CAST(unixepoch('subsec') * 1000 AS INTEGER) WHERE s.deployment = ?1 GROUP BY s.outbox

-- store: any_undelivered_event
SELECT 1 FROM "__outbox" t WHERE t.dispatched_at IS NULL AND coalesce(t.state, '') <> 'suppressed' LIMIT 1

-- store: delete_stalls
DELETE FROM stalls WHERE instance_id = ?1 OR expires_ms <= CAST(unixepoch('subsec') * 1000 AS INTEGER)

-- store: insert_stalls
INSERT INTO stalls (instance_id, deployment, stalls, expires_ms) VALUES (?1, ?2, ?3, CAST(unixepoch('subsec') * 1000 AS INTEGER) + 10000)

-- store: live_stalls
SELECT stalls FROM stalls WHERE deployment = ?1 AND expires_ms > CAST(unixepoch('subsec') * 1000 AS INTEGER) ORDER BY instance_id

-- index lease: insert_if_missing
INSERT INTO index_leases (index_id, version, instance_id, expires_ms, definition, generation) VALUES (5, 0, 0, 0, 0, 0) ON CONFLICT DO NOTHING

-- index lease: generation
SELECT generation FROM index_leases WHERE index_id = 5 AND definition = 6

-- index lease: set_definition
UPDATE index_leases SET generation = generation + CASE WHEN definition = 6 THEN 0 ELSE 1 END, definition = 6 WHERE index_id = 5

-- index lease: acquire
UPDATE index_leases SET version = CASE WHEN version < (CAST(unixepoch('subsec') * 1000 AS INTEGER)) * 1000 THEN (CAST(unixepoch('subsec') * 1000 AS INTEGER)) * 1000 ELSE version + 1 END, instance_id = ?1, expires_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER) + 10000, generation = generation + CASE WHEN definition = 6 THEN 0 ELSE 1 END, definition = 6 WHERE index_id = 5 AND (expires_ms <= CAST(unixepoch('subsec') * 1000 AS INTEGER) OR instance_id IN (SELECT value FROM json_each(?2)))

-- index lease: current
SELECT version, instance_id FROM index_leases WHERE index_id = 5

-- index lease: renew
UPDATE index_leases SET expires_ms = CAST(unixepoch('subsec') * 1000 AS INTEGER) + 10000 WHERE index_id = 5 AND version = ?1

-- index lease: release
UPDATE index_leases SET expires_ms = 0 WHERE index_id = 5 AND version = ?1

