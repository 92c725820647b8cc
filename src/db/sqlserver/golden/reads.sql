SELECT 1, t."Id", CAST(t."Code" AS nvarchar(max)), CAST(t."Total" AS nvarchar(50)), NULL FROM "dbo"."Orders" t WHERE ((t."Code" = CAST(@P1 AS varchar(4000)) COLLATE SQL_Latin1_General_CP1_CI_AS AND CAST(CAST(t."Code" AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(CAST(@P1 AS varchar(4000)) COLLATE SQL_Latin1_General_CP1_CI_AS AS nvarchar(max)) + N'|' AS varbinary(max))) AND t."Code" = CAST(@P2 AS nvarchar(4000)) COLLATE SQL_Latin1_General_CP1_CI_AS AND t."Total" < CAST(@P3 AS decimal(38, 3)) AND t."Placed" IN (SELECT l.c0 FROM (SELECT CAST(CAST(j.c0 AS datetime2) AS datetime) AS c0, j.n FROM OPENJSON(@P4) WITH (n int, c0 nvarchar(4000)) j) l) AND CAST(t."Code" AS nvarchar(max)) COLLATE Latin1_General_BIN2 LIKE @P5 AND EXISTS (SELECT 1 FROM OPENJSON(t."Extra") j WHERE j."key" = @P6 AND (CAST(CAST(j.value AS nvarchar(max)) + N'|' AS varbinary(max)) = CAST(CAST(@P7 AS nvarchar(max)) + N'|' AS varbinary(max))))) ORDER BY CASE WHEN t."Code" IS NULL THEN 1 ELSE 0 END DESC, t."Code" DESC, t."Id" DESC OFFSET @P8 ROWS FETCH NEXT 5 ROWS ONLY
-- @P1: Text("a'b")
-- @P2: Text("é")
-- @P3: Text("1.005")
-- @P4: Text("[{\"n\":\"1\",\"c0\":\"2024-01-01T10:00:00.003\"},{\"n\":\"2\",\"c0\":\"2024-01-02T00:00:00.000\"}]")
-- @P5: Text("[[]a][%]_")
-- @P6: Text("owner")
-- @P7: Text("7")
-- @P8: Integer(10)

SELECT 1, t."Id", CAST(t."Code" AS nvarchar(max)), CAST(t."Total" AS nvarchar(50)), NULL FROM (SELECT CAST(@P1 AS bigint) AS c0, 1 AS n) m CROSS JOIN "dbo"."Orders" t WITH (FORCESEEK, UPDLOCK, ROWLOCK) WHERE t."Id" = m.c0 AND 1 = 1
-- @P1: Integer(1)

SELECT m.n, t."Id", CAST(t."Code" AS nvarchar(max)), CAST(t."Total" AS nvarchar(50)), NULL FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000)) j) m CROSS JOIN "dbo"."Orders" t WITH (FORCESEEK, REPEATABLEREAD, ROWLOCK) WHERE t."Id" = m.c0 AND 1 = 1 ORDER BY m.n
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\"},{\"n\":\"2\",\"c0\":\"2\"}]")

SELECT TOP (@P2) m.n, t."Id" FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000)) j) m CROSS JOIN "dbo"."Lines" t WITH (XLOCK, HOLDLOCK, ROWLOCK) WHERE t."OrderId" = m.c0 AND 1 = 1 ORDER BY m.n
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\"},{\"n\":\"2\",\"c0\":\"2\"}]")
-- @P2: Integer(9)
-- @P3: LockByWriting("UPDATE TOP (@P2) t SET \"OrderId\" = t.\"OrderId\" FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000)) j) m CROSS JOIN \"dbo\".\"Lines\" t WHERE t.\"OrderId\" = m.c0 AND 1 = 1; ")

SELECT p.n, p.c0 FROM (SELECT m.n, row_number() OVER (PARTITION BY m.n ORDER BY (SELECT NULL)) AS r, t."Id" AS c0 FROM (SELECT CAST(j.c0 AS bigint) AS c0, j.n FROM OPENJSON(@P1) WITH (n int, c0 nvarchar(4000)) j) m CROSS JOIN "dbo"."Lines" t WHERE t."OrderId" = m.c0 AND 1 = 1) p WHERE p.r > @P2 AND p.r <= @P3 ORDER BY p.n, p.r
-- @P1: Text("[{\"n\":\"1\",\"c0\":\"1\"},{\"n\":\"2\",\"c0\":\"2\"}]")
-- @P2: Integer(10)
-- @P3: Integer(15)

