// The API's schema, as introspection gives it.

/**
 * @typedef {{kind: string, name: string | null, ofType?: TypeRef | null}} TypeRef
 * @typedef {{name: string, type?: TypeRef, args?: Field[]}} Field A field, an argument or an enum's value.
 * @typedef {{kind: string, name: string, fields: Field[] | null, inputFields: Field[] | null, enumValues: Field[] | null}} Type
 * @typedef {Map<string, Type>} Schema
 */

export const INTROSPECTION = `{ __schema { types {
  kind name enumValues { name } inputFields { name type { ...Ref } }
  fields { name type { ...Ref } args { name type { ...Ref } } }
} } }
fragment Ref on __Type { kind name ofType { kind name ofType { kind name ofType { kind name } } } }`;

/**
 * Returns the type as a query spells it, such as `[Int!]`.
 * @param {TypeRef | null | undefined} type
 * @returns {string}
 */
export function typeText(type) {
  if (type?.kind === "NON_NULL") return `${typeText(type.ofType)}!`;
  return type?.kind === "LIST" ? `[${typeText(type.ofType)}]` : (type?.name ?? "");
}

/**
 * Returns the name of the field's type, without list and non-null wrappers.
 * @param {Field | undefined} field
 * @returns {string}
 */
export function typeName(field) {
  return typeText(field?.type).replace(/\W/g, "");
}

/**
 * Returns the fields of an object or input type, or the values of an enum.
 * @param {Schema} schema
 * @param {string} name
 * @returns {Field[]}
 */
export function membersOf(schema, name) {
  const type = schema.get(name);
  return type?.fields ?? type?.inputFields ?? type?.enumValues ?? [];
}

/**
 * Returns the fields of the rows in a page, or none if the field is not a page.
 * @param {Schema} schema
 * @param {Field | undefined} field
 * @returns {Field[]}
 */
export function rowFieldsOf(schema, field) {
  return membersOf(schema, typeName(membersOf(schema, typeName(field)).find((it) => it.name === "data")));
}

/**
 * Returns a query for the first table's columns, or an empty text if there is no table. It has a name, so that another
 * operation can be added to it.
 * @param {Schema} schema
 * @returns {string}
 */
export function firstQuery(schema) {
  const table = membersOf(schema, "Query")[0];
  const columns = rowFieldsOf(schema, table).filter((it) => schema.get(typeName(it))?.kind === "SCALAR");
  if (!table || !columns.length) return "";
  const lines = columns.map((it) => `      ${it.name}\n`).join("");
  return `query FirstRows {\n  ${table.name}(limit: 10) {\n    total\n    data {\n${lines}    }\n  }\n}\n`;
}
