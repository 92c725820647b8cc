//! Parses the context messages of other programs, which can contain anything.

use serde_json::Value;

use crate::event::WriteContext;
use crate::store::ContextMessage;

/// The error says what is wrong without quoting the message, since it is logged.
pub fn parse(bytes: &[u8]) -> Result<ContextMessage, &'static str> {
    if bytes.len() > WriteContext::MAX_BYTES {
        return Err("it is longer than 4096 bytes");
    }
    let Ok(Value::Object(mut members)) = serde_json::from_slice(bytes) else { return Err("it is not a JSON object") };
    if let Some(actor @ Value::Number(_)) = members.get_mut("actor") {
        *actor = actor.to_string().into();
    }
    let message: ContextMessage = serde_json::from_value(members.into()).map_err(|_| "a member is not a string")?;
    let WriteContext { actor, reason, traceparent } = &message.context;
    if actor.as_ref().is_some_and(|it| it.contains(char::is_control))
        || reason.as_ref().is_some_and(|it| it.contains('\0'))
    {
        return Err("it contains a control character");
    }
    if traceparent.as_deref().is_some_and(|it| !WriteContext::is_traceparent(it)) {
        return Err("its `traceparent` is not valid");
    }
    Ok(message)
}
