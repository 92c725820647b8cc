DECLARE @written TABLE (n int, c0 int NULL, c1 nvarchar(max) NULL); INSERT INTO "dbo"."Orders" ("Code", "Total") OUTPUT 1, inserted."Id", inserted."Code" INTO @written VALUES (CAST(@P1 AS varchar(4000)) COLLATE SQL_Latin1_General_CP1_CI_AS, CAST(@P2 AS decimal(38, 2))); SELECT w.n, w.c0, CAST(w.c1 AS nvarchar(max)) FROM @written w ORDER BY w.n
-- @P1: Text("a")
-- @P2: Text("1.5")

INSERT INTO "dbo"."__outbox" ("aggregate") OUTPUT 1, inserted."id", inserted."aggregate" VALUES (CAST(@P1 AS nvarchar(4000)) COLLATE Latin1_General_BIN2)
-- @P1: Text("dbo.Orders")

SELECT TOP (1) 1 FROM (SELECT CAST(@P1 AS nvarchar(4000)) COLLATE SQL_Latin1_General_CP1_CI_AS AS c0, 1 AS n) m WHERE CAST(CAST(CAST(m.c0 AS varchar(max)) AS nvarchar(max)) + N'|' AS varbinary(max)) <> CAST(CAST(m.c0 AS nvarchar(max)) + N'|' AS varbinary(max))
-- @P1: Text("é")

DECLARE @written TABLE (n int, c0 int NULL, c1 nvarchar(max) NULL); INSERT INTO "dbo"."Orders" ("Code", "Extra") OUTPUT 1, inserted."Id", inserted."Code" INTO @written VALUES (CAST(@P1 AS varchar(4000)) COLLATE SQL_Latin1_General_CP1_CI_AS, CAST(@P2 AS nvarchar(4000)) COLLATE Latin1_General_CI_AS); INSERT INTO "dbo"."Orders" ("Code", "Extra") OUTPUT 2, inserted."Id", inserted."Code" INTO @written VALUES (CAST(@P3 AS nvarchar(4000)) COLLATE SQL_Latin1_General_CP1_CI_AS, CAST(NULL AS nvarchar(4000)) COLLATE Latin1_General_CI_AS); SELECT w.n, w.c0, CAST(w.c1 AS nvarchar(max)) FROM @written w ORDER BY w.n
-- @P1: Text("a")
-- @P2: Text("[\"~\"]")
-- @P3: Text("é")

INSERT INTO "dbo"."Orders" ("Id", "Code") SELECT m.c0, m.c1 FROM (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS varchar(4000)) COLLATE SQL_Latin1_General_CP1_CI_AS AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) m ORDER BY m.n; SELECT m.n, t."Id", CAST(t."Code" AS nvarchar(max)) FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P2) WITH (n int, c0 nvarchar(4000)) j) m, "dbo"."Orders" t WITH (FORCESEEK) WHERE t."Id" = m.c0 AND 1 = 1 ORDER BY m.n
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"7\",\"c1\":\"a\"},{\"n\":\"2\",\"c0\":\"8\",\"c1\":\"b\"}]")
-- @P2: Text("[{\"n\":\"1\",\"c0\":\"7\"},{\"n\":\"2\",\"c0\":\"8\"}]")

DECLARE @written TABLE (n int, c0 uniqueidentifier NULL, c1 int NULL); INSERT INTO "dbo"."Lines" ("OrderId") OUTPUT 1, inserted."Id", inserted."OrderId" INTO @written VALUES (CAST(@P1 AS bigint)); INSERT INTO "dbo"."Lines" ("OrderId") OUTPUT 2, inserted."Id", inserted."OrderId" INTO @written VALUES (CAST(@P2 AS bigint)); SELECT w.n, w.c0, w.c1 FROM @written w ORDER BY w.n
-- @P1: Integer(1)
-- @P2: Integer(2)

UPDATE t SET "Extra" = m.c1 FROM "dbo"."Orders" t WITH (FORCESEEK), (SELECT CAST(j.c0 AS bigint) AS c0, CAST((SELECT x.value FROM OPENJSON(r.value) x WHERE x."key" = N'c1') AS nvarchar(max)) COLLATE Latin1_General_CI_AS AS c1, j.n FROM OPENJSON(@P1) r CROSS APPLY OPENJSON(r.value) WITH (n int, c0 nvarchar(4000)) j) m WHERE t."Id" = m.c0 AND 1 = 1; SELECT m.n, t."Id", CAST(t."Code" AS nvarchar(max)) FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P2) WITH (n int, c0 nvarchar(4000)) j) m, "dbo"."Orders" t WITH (FORCESEEK) WHERE t."Id" = m.c0 AND 1 = 1 ORDER BY m.n
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"[11111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111
-- @P2: Text("[{\"n\":\"1\",\"c0\":\"1\"},{\"n\":\"2\",\"c0\":\"2\"}]")

UPDATE t SET "Placed" = m.c1 FROM "dbo"."Orders" t WITH (FORCESEEK), (SELECT CAST(@P1 AS bigint) AS c0, CAST(CAST(@P2 AS datetime2) AS datetime) AS c1, 1 AS n) m WHERE t."Id" = m.c0 AND 1 = 1; SELECT m.n, t."Id", CAST(t."Code" AS nvarchar(max)) FROM (SELECT CAST(@P3 AS bigint) AS c0, 1 AS n) m, "dbo"."Orders" t WITH (FORCESEEK) WHERE t."Id" = m.c0 AND 1 = 1 ORDER BY m.n
-- @P1: Integer(1)
-- @P2: Text("2024-01-01T10:00:00.000")
-- @P3: Integer(1)

UPDATE t SET "Raw" = m.c1 FROM "dbo"."Lines" t WITH (FORCESEEK), (SELECT c0, c1, n FROM (VALUES (CAST(@P1 AS uniqueidentifier), CAST(@P2 AS varbinary(max)), 1), (CAST(@P3 AS uniqueidentifier), CAST(NULL AS varbinary(max)), 2)) v (c0, c1, n)) m WHERE t."Id" = m.c0 AND 1 = 1; SELECT m.n, t."Id", t."OrderId" FROM (SELECT CAST(j.c0 AS uniqueidentifier) AS c0, j.n FROM OPENJSON(@P4) WITH (n int, c0 nvarchar(4000)) j) m, "dbo"."Lines" t WITH (FORCESEEK) WHERE t."Id" = m.c0 AND 1 = 1 ORDER BY m.n
-- @P1: Text("00112233-4455-6677-8899-aabbccddeeff")
-- @P2: Bytes([0])
-- @P3: Text("00112233-4455-6677-8899-aabbccddee00")
-- @P4: Text("[{\"n\":\"1\",\"c0\":\"00112233-4455-6677-8899-aabbccddeeff\"},{\"n\":\"2\",\"c0\":\"00112233-4455-6677-8899-aabbccddee00\"}]")

SELECT m.n, t."Id", CAST(t."Code" AS nvarchar(max)) FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000)) j) m, "dbo"."Orders" t WITH (FORCESEEK) WHERE t."Id" = m.c0 AND 1 = 1 ORDER BY m.n
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\"},{\"n\":\"2\",\"c0\":\"2\"}]")

DELETE t FROM "dbo"."Orders" t WITH (FORCESEEK), (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000)) j) m WHERE t."Id" = m.c0 AND 1 = 1; SELECT m.n FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000)) j) m, "dbo"."Orders" t WITH (FORCESEEK) WHERE t."Id" = m.c0 AND 1 = 1 ORDER BY m.n
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\"},{\"n\":\"2\",\"c0\":\"2\"}]")

UPDATE t SET "Code" = m.c1 FROM "dbo"."Orders" t WITH (FORCESEEK), (SELECT CAST(j.c0 AS bigint) AS c0, CAST(j.c1 AS varchar(4000)) COLLATE SQL_Latin1_General_CP1_CI_AS AS c1, j.n FROM (SELECT j.c0 AS c0, REPLACE(REPLACE(j.c1 COLLATE Latin1_General_BIN2, N'~q', NCHAR(34)), N'~z', NCHAR(126)) AS c1, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000), c1 nvarchar(4000)) j) j) m WHERE t."Id" = m.c0 AND 1 = 1; SELECT m.n, t."Id", CAST(t."Code" AS nvarchar(max)) FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P2) WITH (n int, c0 nvarchar(4000)) j) m, "dbo"."Orders" t WITH (FORCESEEK) WHERE t."Id" = m.c0 AND 1 = 1 ORDER BY m.n
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\",\"c1\":\"a~z\"},{\"n\":\"2\",\"c0\":\"2\",\"c1\":\"~qb~q\"}]")
-- @P2: Text("[{\"n\":\"1\",\"c0\":\"1\"},{\"n\":\"2\",\"c0\":\"2\"}]")

