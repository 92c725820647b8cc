SET QUOTED_IDENTIFIER ON; SET ANSI_NULLS ON; SET ANSI_PADDING ON; SET ANSI_WARNINGS ON; SET ARITHABORT ON; SET CONCAT_NULL_YIELDS_NULL ON; SET NUMERIC_ROUNDABORT OFF

IF OBJECT_ID(N'"dbo"."__outbox"', N'U') IS NULL CREATE TABLE "dbo"."__outbox" (
    "id" bigint IDENTITY NOT NULL PRIMARY KEY,
    "aggregate" nvarchar(256) COLLATE Latin1_General_BIN2 NOT NULL,
    "op" nvarchar(16) COLLATE Latin1_General_BIN2 NOT NULL,
    "payload" nvarchar(max) COLLATE Latin1_General_BIN2 NOT NULL,
    "tenant" nvarchar(128) COLLATE Latin1_General_BIN2 NULL,
    "created_at" datetime2(6) NOT NULL DEFAULT SYSUTCDATETIME(),
    "dispatched_at" datetime2(6) NULL,
    "attempts" int NOT NULL DEFAULT 0,
    "dead" bit NOT NULL DEFAULT 0,
    "afterword_details" nvarchar(max) COLLATE Latin1_General_BIN2 NULL,
    "state" nvarchar(16) COLLATE Latin1_General_BIN2 NULL,
    "change_set_id" bigint NULL
)

CREATE INDEX "__outbox_pending" ON "dbo"."__outbox" ("id") INCLUDE ("dispatched_at", "dead") WHERE dispatched_at IS NULL AND dead = 0

CREATE INDEX "__outbox_by_set" ON "dbo"."__outbox" ("change_set_id") WHERE change_set_id IS NOT NULL

IF OBJECT_ID(N'"dbo"."__afterword_deliveries"', N'U') IS NULL CREATE TABLE "dbo"."__afterword_deliveries" (
    "event_id" bigint NOT NULL,
    "sink_id" bigint NOT NULL,
    "key_hash" bigint NOT NULL,
    "state" nvarchar(16) COLLATE Latin1_General_BIN2 NOT NULL,
    "attempts" int NOT NULL DEFAULT 0,
    "failures" int NOT NULL DEFAULT 0,
    "due_ms" bigint NULL,
    "error" nvarchar(max) COLLATE Latin1_General_BIN2 NULL,
    "replayed_ms" bigint NULL,
    "uncovered" nvarchar(max) COLLATE Latin1_General_BIN2 NULL,
    "tracked" bit NOT NULL DEFAULT 0,
    "replays_whole" bit NOT NULL DEFAULT 0,
    "finished" nvarchar(max) COLLATE Latin1_General_BIN2 NULL,
    "backoff_ms" bigint NULL,
    PRIMARY KEY (event_id, sink_id)
)

CREATE INDEX "__afterword_deliveries_waiting" ON "dbo"."__afterword_deliveries" ("key_hash", "sink_id", "event_id") INCLUDE ("state") WHERE state = 'waiting'

CREATE INDEX "__afterword_deliveries_dead" ON "dbo"."__afterword_deliveries" ("key_hash", "sink_id") INCLUDE ("state") WHERE state = 'dead'

CREATE INDEX "__afterword_deliveries_due" ON "dbo"."__afterword_deliveries" ("sink_id", "due_ms", "event_id") WHERE due_ms IS NOT NULL

IF OBJECT_ID(N'"dbo"."__history"', N'U') IS NULL CREATE TABLE "dbo"."__history" (
    "id" bigint IDENTITY NOT NULL PRIMARY KEY,
    "entity" nvarchar(256) COLLATE Latin1_General_BIN2 NOT NULL,
    "entity_id" nvarchar(590) COLLATE Latin1_General_BIN2 NOT NULL,
    "op" nvarchar(16) COLLATE Latin1_General_BIN2 NOT NULL,
    "actor" nvarchar(max) COLLATE Latin1_General_BIN2 NULL,
    "changed_at" datetime2(6) NOT NULL,
    "before" nvarchar(max) COLLATE Latin1_General_BIN2 NULL,
    "after" nvarchar(max) COLLATE Latin1_General_BIN2 NULL,
    "changed_columns" nvarchar(max) COLLATE Latin1_General_BIN2 NULL,
    "tenant" nvarchar(128) COLLATE Latin1_General_BIN2 NULL,
    "change_set_id" bigint NULL
)

CREATE INDEX "__history_entity" ON "dbo"."__history" ("entity", "entity_id", "id")

IF OBJECT_ID(N'"dbo"."__afterword_claims"', N'U') IS NULL CREATE TABLE "dbo"."__afterword_claims" (
    "event_id" bigint NOT NULL,
    "compensated_by" bigint NULL,
    "op" nvarchar(16) COLLATE Latin1_General_BIN2 NULL,
    "sinks" nvarchar(max) COLLATE Latin1_General_BIN2 NULL,
    PRIMARY KEY (event_id)
)

CREATE INDEX "__afterword_claims_compensated" ON "dbo"."__afterword_claims" ("compensated_by") WHERE compensated_by IS NOT NULL

IF OBJECT_ID(N'"dbo"."__afterword_schemas"', N'U') IS NULL CREATE TABLE "dbo"."__afterword_schemas" (
    "revision" bigint NOT NULL,
    "changes" nvarchar(max) COLLATE Latin1_General_BIN2 NOT NULL,
    PRIMARY KEY (revision)
)

INSERT INTO "dbo"."__afterword_format" (version) SELECT version FROM (SELECT 2) AS excluded (version) WHERE NOT EXISTS (SELECT 1 FROM "dbo"."__afterword_format" AS t WITH (FORCESEEK, UPDLOCK, HOLDLOCK) WHERE t.version = excluded.version)

IF OBJECT_ID(N'"dbo"."afterword_arrival"') IS NULL CREATE SEQUENCE "dbo"."afterword_arrival" AS bigint START WITH 1

ALTER TABLE "dbo"."Lines" ADD "afterword_arrival" bigint NULL DEFAULT (NEXT VALUE FOR "dbo"."afterword_arrival")

ALTER TABLE "dbo"."Lines" ADD "afterword_order" bigint NULL

ALTER TABLE "dbo"."Lines" ADD "published_at" datetime2(6) NULL

UPDATE "dbo"."Lines" SET "published_at" = SYSUTCDATETIME() WHERE "published_at" IS NULL AND NOT EXISTS (SELECT 1 FROM "dbo"."__afterword_relays" AS r WHERE r.name = N'dbo.Lines')

INSERT INTO "dbo"."__afterword_relays" (name, skipped, numbered) SELECT name, skipped, numbered FROM (SELECT N'dbo.Lines', 0, coalesce((SELECT max("afterword_order") FROM "dbo"."Lines"), 0)) AS excluded (name, skipped, numbered) WHERE NOT EXISTS (SELECT 1 FROM "dbo"."__afterword_relays" AS t WITH (FORCESEEK, UPDLOCK, HOLDLOCK) WHERE t.name = excluded.name COLLATE Latin1_General_BIN2)

UPDATE r SET marker = N'["published_at"]' FROM "dbo"."__afterword_relays" AS r WHERE r.name = N'dbo.Lines'

CREATE INDEX "afterword_84287bd7_unnumbered" ON "dbo"."Lines" ("afterword_order", "published_at", "afterword_arrival")
