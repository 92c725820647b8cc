//! The query editor, served from the binary.

use axum::Router;
use axum::response::Response;
use axum::routing::get;

use super::assets::{CSS, HTML, SCRIPT, asset};

const FILES: [(&str, &str, &str); 9] = [
    ("/editor/editor.css", CSS, include_str!("editor.css")),
    ("/editor/editor.js", SCRIPT, include_str!("editor.js")),
    ("/editor/completion.js", SCRIPT, include_str!("completion.js")),
    ("/editor/dom.js", SCRIPT, include_str!("dom.js")),
    ("/editor/explorer.js", SCRIPT, include_str!("explorer.js")),
    ("/editor/request.js", SCRIPT, include_str!("request.js")),
    ("/editor/schema.js", SCRIPT, include_str!("schema.js")),
    ("/editor/suggestions.js", SCRIPT, include_str!("suggestions.js")),
    ("/editor/syntax.js", SCRIPT, include_str!("syntax.js")),
];

pub fn routes() -> Router {
    FILES.into_iter().fold(Router::new(), |router, (path, content_type, body)| {
        router.route(path, get(async move || asset(content_type, body)))
    })
}

pub fn page() -> Response {
    asset(HTML, include_str!("editor.html"))
}
