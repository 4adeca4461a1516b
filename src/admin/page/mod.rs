//! Serves the status page's files, which are compiled into the binary unchanged.

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::routing::get;

/// This policy forbids requests to other sites. It also forbids framing, by which another page could trick someone into
/// clicking a control.
const POLICY: &str = "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'self'; base-uri 'none'";

const SCRIPTS: [(&str, &str); 21] = [
    ("/status.js", include_str!("status.js")),
    ("/api.js", include_str!("api.js")),
    ("/changes.js", include_str!("changes.js")),
    ("/headline.js", include_str!("headline.js")),
    ("/cards.js", include_str!("cards.js")),
    ("/chart.js", include_str!("chart.js")),
    ("/outages.js", include_str!("outages.js")),
    ("/doubts.js", include_str!("doubts.js")),
    ("/doubt-filter.js", include_str!("doubt-filter.js")),
    ("/doubt-pager.js", include_str!("doubt-pager.js")),
    ("/doubt-rows.js", include_str!("doubt-rows.js")),
    ("/doubt-selection.js", include_str!("doubt-selection.js")),
    ("/doubt-resolve.js", include_str!("doubt-resolve.js")),
    ("/doubt-history.js", include_str!("doubt-history.js")),
    ("/doubt-text.js", include_str!("doubt-text.js")),
    ("/fleet.js", include_str!("fleet.js")),
    ("/controls.js", include_str!("controls.js")),
    ("/dialog.js", include_str!("dialog.js")),
    ("/token.js", include_str!("token.js")),
    ("/taps.js", include_str!("taps.js")),
    ("/text.js", include_str!("text.js")),
];

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let file = |media_type, text: &'static str| {
        let headers = [
            (CONTENT_TYPE, media_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        get((headers, text))
    };
    let mut router = Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("index.html")))
        .route("/status.css", file("text/css; charset=utf-8", include_str!("status.css")));
    for (path, text) in SCRIPTS {
        router = router.route(path, file("text/javascript; charset=utf-8", text));
    }
    router
}
