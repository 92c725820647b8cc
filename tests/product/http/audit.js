// Runs the audits of `graphql-http` against the URL in the first argument, and prints a line for each.

import { auditServer } from "graphql-http";

for (const result of await auditServer({ url: process.argv[2] ?? "" })) {
  console.log(result.status === "ok" ? `ok ${result.name}` : `${result.status} ${result.name}: ${result.reason}`);
}
