//! Makes a mutation with an `Idempotency-Key` commit at most once, and gives each repeat the first answer.
//!
//! The mutation's transaction begins by inserting the key's row, and ends by storing the answer in it. So the key, the
//! answer and the writes commit together or not at all. The insert of a repeat fails on the primary key, after waiting
//! for the first transaction if that is still open. A request that fails for any reason then looks for a stored answer,
//! which also settles a commit in doubt that went through.

mod digests;
mod shown_rows;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::caller::Context;
use crate::db::{Access, Filter, Matching, Select, Target, Transaction};
use crate::error::{Code, Error, Result, Retry};
use crate::model::catalog::Table;
use crate::model::system_tables::answers::{ANSWER, EXPIRES_MS, KEY_HASH, KEYRING, PART, SHOWN_ROWS};
use crate::value::cipher::Keyring;
use crate::value::{Json, JsonChunks, Row, Value};

pub use digests::RequestText;
pub use shown_rows::ShownRows;

const LIFETIME: Duration = Duration::from_hours(24);
/// Encrypted and escaped, an answer of this size still fits MariaDB's default `max_allowed_packet`.
pub const MAX_ANSWER_BYTES: usize = 4 << 20;

/// Where a deployment stores answers.
#[derive(Clone, Copy)]
pub struct AnswerStore<'a> {
    pub table: &'a Table,
    pub keyrings: &'a [Arc<Keyring>],
}

/// The key of one request.
pub struct IdempotencyKey<'a> {
    store: AnswerStore<'a>,
    key_hash: String,
    sender: Sender,
}

/// What a repeat must have in common with the first request to get its answer.
#[derive(Serialize, Deserialize)]
struct Sender {
    request_digest: String,
    permissions_digest: String,
}

/// The part of a response that is known when a transaction commits, less what earlier transactions have stored.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Answer {
    /// Members of `data`, as JSON without the braces. They are stored on a line of their own, after the other fields.
    #[serde(skip)]
    pub members: JsonChunks,
    /// Stored in a column of its own, which is never encrypted.
    #[serde(skip)]
    pub shown_rows: ShownRows,
    pub errors: Vec<serde_json::Value>,
    /// How many of the operation's root fields come after `members`.
    pub remaining_fields: usize,
}

/// One transaction of a request that has a key. `T` is the transaction's result.
pub struct KeyedCommit<'a, T> {
    key: &'a IdempotencyKey<'a>,
    part: usize,
    answer: &'a (dyn Fn(&T) -> Answer + Sync),
    is_stored: AtomicBool,
    /// The insert of the key has met another request's row.
    is_taken: AtomicBool,
}

impl<'a> IdempotencyKey<'a> {
    pub fn new(context: Context, store: AnswerStore<'a>, key: &str, request: &RequestText) -> Self {
        let sender = Sender {
            request_digest: digests::request(key, request, context.limits.depth),
            permissions_digest: digests::permissions(context),
        };
        Self { store, key_hash: digests::key(context.caller, key), sender }
    }

    fn primary_key(&self, part: usize) -> Row {
        vec![Value::text(&*self.key_hash), Value::Int(part as i64)]
    }

    /// Returns the answer of the transaction `part`, if that has committed.
    pub async fn stored_answer(&self, context: Context<'_>, part: usize) -> Result<Option<Answer>> {
        self.find(context, part, Access::SingleRead).await?.map(|row| self.open(&row)).transpose()
    }

    async fn find(&self, context: Context<'_>, part: usize, access: Access) -> Result<Option<Row>> {
        let table = self.store.table;
        let key = [self.primary_key(part)];
        let select = Select::matching(table, Matching::on(&table.key, &key), Filter::EVERYTHING, &[ANSWER, KEYRING]);
        let read = || async {
            let mut transaction = context.database.begin(access, context.deadline).await?;
            let rows = transaction.select(&select).await;
            transaction.finish(rows).await
        };
        Ok(context.admit(Target::table(&table.name), read).await?.pop().map(|(_, row)| row))
    }

    /// Returns the values of `ANSWER` and `KEYRING`. If the rules encrypt any column, the whole answer is encrypted,
    /// since it may show that column, and the request's digest could confirm a guess at its value.
    fn seal(&self, context: Context, answer: &Answer) -> Result<[Value; 2]> {
        let head = serde_json::to_string(&(&self.sender, answer)).map_err(Error::internal)?;
        let text = format!("{head}\n{}", answer.members.clone().into_string());
        Ok(match context.model.tables.iter().find_map(|table| table.guards.encrypted.values().next()) {
            Some(encrypted) => [Value::text(encrypted.keys.seal(&text)?), Value::text(encrypted.keys.name())],
            None => [Value::text(text), Value::Null],
        })
    }

    fn open(&self, row: &Row) -> Result<Answer> {
        let unreadable = |cause: String| committed_but(Code::Internal, "its answer cannot be read").caused_by(cause);
        let mut text = row[0].as_text().ok_or_else(|| committed_but(Code::Expired, "its answer has been erased"))?;
        if let Some(name) = row[1].as_text() {
            let keys = self.store.keyrings.iter().find(|keys| keys.name() == name);
            let keys = keys.ok_or_else(|| unreadable(format!("a stored answer needs the keys `{name}`")))?;
            text = keys.open(&text).map_err(|error| unreadable(error.to_string()))?.into();
        }
        let parsed =
            text.split_once('\n').and_then(|(head, members)| Some((serde_json::from_str(head).ok()?, members)));
        let ((sender, answer), members): ((Sender, Answer), _) =
            parsed.ok_or_else(|| unreadable("a stored answer is damaged".into()))?;
        if sender.request_digest != self.sender.request_digest {
            let message = "this `Idempotency-Key` was used for a different request: give each request its own key";
            return Err(Error::new(Code::Conflict, message));
        }
        if sender.permissions_digest != self.sender.permissions_digest {
            return Err(committed_but(Code::AccessDenied, "its answer is for a token with other roles or row scopes"));
        }
        Ok(Answer { members: members.to_owned().into(), ..answer })
    }
}

/// The error for a repeat that cannot be given the first answer.
pub fn committed_but(code: Code, why: &str) -> Error {
    Error::new(code, format!("a mutation with this `Idempotency-Key` has committed, but {why}"))
}

impl<'a, T> KeyedCommit<'a, T> {
    /// `part` is how many transactions of the request have committed before this one.
    pub fn new(key: &'a IdempotencyKey<'a>, part: usize, answer: &'a (dyn Fn(&T) -> Answer + Sync)) -> Self {
        Self { key, part, answer, is_stored: AtomicBool::new(false), is_taken: AtomicBool::new(false) }
    }

    /// Returns whether the last attempt stored an answer. A dry run or a refused undo succeeds without one.
    pub fn is_stored(&self) -> bool {
        self.is_stored.load(Ordering::Relaxed)
    }

    /// Call first in the transaction, so that a repeat waits while it has no other lock, and writes nothing.
    pub async fn insert_key(&self, context: Context<'_>, transaction: &mut dyn Transaction) -> Result<()> {
        self.is_stored.store(false, Ordering::Relaxed);
        let mut row = self.key.primary_key(self.part);
        row.push(Value::Int(context.now.as_millisecond() + LIFETIME.as_millis() as i64));
        match transaction.insert(self.key.store.table, &[KEY_HASH, PART, EXPIRES_MS], &[row], &[]).await {
            // The caller sees this only if `recover` then finds no answer.
            Err(error) if error.code == Code::Constraint || error.retry == Retry::WithMoreTime => {
                self.is_taken.store(error.code == Code::Constraint, Ordering::Relaxed);
                let message = "another request with this `Idempotency-Key` may be running: send this one again";
                Err(Error::new(Code::Unavailable, message))
            }
            inserted => inserted.map(drop),
        }
    }

    /// Call last before the commit.
    pub async fn store_answer(
        &self,
        context: Context<'_>,
        transaction: &mut dyn Transaction,
        result: &T,
    ) -> Result<()> {
        let answer = (self.answer)(result);
        if answer.members.len() > MAX_ANSWER_BYTES {
            let advice = "nothing was written; select less in a mutation that has an `Idempotency-Key`";
            return Err(Error::too_large("stored answer", ByteSize::b(MAX_ANSWER_BYTES as u64), advice));
        }
        let mut row = self.key.primary_key(self.part);
        row.extend(self.key.seal(context, &answer)?);
        row.push(Value::text(serde_json::to_string(&answer.shown_rows).map_err(Error::internal)?));
        transaction.update(self.key.store.table, &[ANSWER, KEYRING, SHOWN_ROWS], &[row]).await?;
        self.is_stored.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Returns the answer of the transaction, which has just failed with `error`, if it has committed after all: in
    /// an earlier request, or in this one without the database's confirmation. Otherwise returns the error.
    pub async fn recover(&self, context: Context<'_>, error: Error) -> Result<Answer> {
        if error.retry == Retry::WithMemory {
            return Err(error);
        }
        // On SQLite, the row may be in a shared commit that is not finished yet. Only a write waits for that.
        let access = if self.is_taken.load(Ordering::Relaxed) { Access::Write } else { Access::SingleRead };
        match self.key.find(context, self.part, access).await {
            Ok(Some(row)) => self.key.open(&row),
            _ if error.is_in_doubt() => {
                let message = "the database did not answer the commit, so its outcome is unknown: \
                               send the request again with the same `Idempotency-Key`";
                Err(Error { message: message.into(), ..error })
            }
            Err(other) if other.retry == Retry::WithMemory => Err(other),
            _ => Err(error),
        }
    }
}

/// What the transaction of an undo, an approval or a rejection does for the request's key, if it has one.
impl Context<'_> {
    pub async fn insert_idempotency_key(self, transaction: &mut dyn Transaction) -> Result<()> {
        let Some(commit) = self.keyed_decision else { return Ok(()) };
        commit.insert_key(self, transaction).await
    }

    pub async fn store_answer(self, transaction: &mut dyn Transaction, result: &Json) -> Result<()> {
        let Some(commit) = self.keyed_decision else { return Ok(()) };
        commit.store_answer(self, transaction, result).await
    }
}
