//! `idempotency_key`, `reference`, `tenant` and `repeats`.

use super::{URL, accepted, assert_explained, refused, run};
use crate::support::*;

#[test]
fn every_kind_of_field_is_printed_and_reads_back() {
    let fields = [
        ("{ header = 'Stripe-Account' }", "{ header = \"stripe-account\" }"),
        ("{ query = 'order' }", "{ query = \"order\" }"),
        ("{ path = 'txid' }", "{ path = \"txid\" }"),
        ("{ json = '/a~1b/*/~01' }", "{ json = \"/a~1b/*/~01\" }"),
        ("{ form = 'metadata[$${id}]' }", "{ form = \"metadata[$${id}]\" }"),
        ("{ xml = '/soap:Envelope/order@id' }", "{ xml = \"Envelope/order/@id\" }"),
    ];
    for (typed, shown) in fields {
        let printed =
            accepted(upstream(URL, &format!("[routes.gateway]\npath = '//{{v}}/cob/{{txid}}'\ntenant = {typed}")));
        assert_mentions(&printed, &[&format!("tenant = {shown}\n")]);
        assert_eq!(accepted(&printed), printed);
    }
}

#[test]
fn a_default_covers_every_route_that_does_not_override_it() {
    let rest = "[defaults]\nrepeats = 'refuse'\nreference = { json = '/id' }\nidempotency_key = { path = 'id' }\n\
                [routes.a]\npath = '/a/{id}'\n\
                [routes.b]\npath = '/b'\nrepeats = 'relay'\nidempotency_key = 'off'\nreference.form = 'id'";
    let printed = accepted(upstream(URL, rest));
    let table = |name| printed.split(&format!("[routes.{name}")).nth(1).unwrap();
    assert_mentions(table("a"), &["\"refuse\"", "json = \"/id\"", "path = \"id\""]);
    assert_mentions(table("b"), &["\"relay\"", "form = \"id\""]);
    assert_mentions(table("gateway"), &["\"refuse\"", "json = \"/id\""]);
    assert_eq!(printed.matches("idempotency_key").count(), 1);
}

#[test]
fn a_mistake_is_explained() {
    assert_explained(&[
        ("[routes.a]\nreference = 'id'", 4, "routes.a.reference", "{ json = \"/id\" }"),
        ("[routes.a]\nreference = { body = 'id' }", 4, "routes.a.reference", "one of header"),
        ("[routes.a]\nreference = { json = '/a', form = 'a' }", 4, "routes.a.reference", "one of header"),
        ("[routes.a]\nreference.json = 'order.id'", 4, "routes.a.reference", "\"/order/id\""),
        ("[routes.a]\nreference = { json = '/a~b' }", 4, "routes.a.reference", "~0"),
        ("[routes.a]\nreference = { xml = '//order' }", 4, "routes.a.reference", "from the root"),
        ("[routes.a]\nreference = { form = '' }", 4, "routes.a.reference", "empty"),
        ("[routes.a]\npath = '/{id}'\ntenant = { path = 'di' }", 5, "routes.a.tenant", "no such placeholder"),
        ("[routes.a]\npath = '/{id}/{id}'\ntenant = { path = 'id' }", 5, "routes.a.tenant", "more than one"),
        ("[defaults]\ntenant = { path = 'id' }\n[routes.a]", 5, "routes.a.tenant", "\"off\""),
        ("[routes.a]\nidempotency_key = { header = 'Stripe-Account' }", 4, "idempotency_key", "taken for repeats"),
        ("[routes.a]\nrepeats = true", 4, "routes.a.repeats", "\"refuse\""),
        ("[routes.a]\npath = '/a'\nread_only = true\nrepeats = 'refuse'", 6, "routes.a.repeats", "read_only"),
        (
            "[defaults]\nrepeats = 'refuse'\n[routes.a]\nmethods = 'POST'\nretry.resend_writes_with_header = 'Key'",
            5,
            "routes.a.repeats",
            "resend_writes_with_header",
        ),
    ]);
}

#[test]
fn no_field_names_a_credentials_header() {
    for key in ["idempotency_key", "reference", "tenant"] {
        let naming = |name| upstream(URL, &format!("[defaults]\n{key} = {{ header = '{name}' }}"));
        for name in ["Authorization", "Cookie", "X-API-Key", "api_key", "access_token", "Ocp-Apim-Subscription-Key"] {
            assert_mentions(&refused(naming(name)), &["line 4", key, "credential"]);
        }
        accepted(naming("X-Idempotency-Token"));
    }
}

#[test]
fn a_name_from_a_variable_is_not_printed() {
    for kind in ["header", "query", "path", "json", "form", "xml"] {
        for (table, value) in [("defaults", "hunter2"), ("routes.a", "hunter2"), ("defaults", "/hunter2")] {
            let config = upstream(URL, &format!("[{table}]\ntenant = {{ {kind} = '${{T_SECRET}}' }}"));
            let check = run(&config, &["check"], &[("T_SECRET", value)]);
            assert!(matches!(check.code, Some(0 | 2)));
            assert!(!(check.stdout + &check.stderr).contains("hunter2"), "{config}");
        }
    }
}

#[test]
fn a_list_of_fields_is_printed_in_order_without_the_default_placeholders_that_a_route_lacks() {
    let rest = "[defaults]\nreference = [{ path = 'id' }, { json = '/id' }]\n\
                [routes.a]\npath = '/a/{id}'\ntenant = [{ query = 'shop' }]\n\
                [routes.b]\npath = '/b/{key}'\nidempotency_key = [{ form = 'key' }, { path = 'key' }]";
    let printed = accepted(upstream(URL, rest));
    let table = |name| printed.split(&format!("[routes.{name}")).nth(1).unwrap();
    assert_mentions(table("a"), &["reference = [{ path = \"id\" }, { json = \"/id\" }]", "tenant = { query = "]);
    assert_mentions(table("b"), &["reference = { json = \"/id\" }", "key = [{ form = \"key\" }, { path = \"key\" }]"]);
    assert_mentions(table("gateway"), &["reference = { json = \"/id\" }"]);
}

#[test]
fn a_mistake_in_a_list_is_explained() {
    let too_long = format!("[routes.a]\ntenant = [{}]", "{ query = 'a' },".repeat(9));
    assert_explained(&[
        ("[routes.a]\ntenant = []", 4, "routes.a.tenant", "1 to 8 fields"),
        (&too_long, 4, "routes.a.tenant", "1 to 8 fields"),
        ("[routes.a]\ntenant = [{ query = 'a' }, 'b']", 4, "routes.a.tenant", "one of header"),
        ("[routes.a]\ntenant = [{ query = 'a' }, { path = 'id' }]", 4, "routes.a.tenant", "no such placeholder"),
        ("[routes.a]\ntenant = [{ query = 'a' }, { header = 'Cookie' }]", 4, "routes.a.tenant", "credential"),
        ("[routes.a]\nidempotency_key = [{ query = 'a' }, { header = 'Date' }]", 4, "key", "taken for repeats"),
    ]);
}

#[test]
fn a_name_from_a_variable_is_not_printed_in_a_list() {
    for list in ["[{ form = '${T_SECRET}' }]", "[{ path = 'id' }, { query = 'a' }, { form = '${T_SECRET}' }]"] {
        let config = upstream(URL, &format!("[defaults]\ntenant = {list}\n[routes.a]\npath = '/{{id}}'"));
        let check = run(&config, &["check"], &[("T_SECRET", "hunter2")]);
        assert!(check.stdout.contains("${T_SECRET}") && !check.stdout.contains("hunter2"), "{check:?}");
        assert_eq!(run(&config, &["check", "--no-secrets"], &[]).code, Some(0));
    }
}

#[test]
fn a_header_is_judged_by_the_words_in_its_name() {
    let as_field = |key, name| upstream(URL, &format!("[defaults]\n{key} = {{ header = '{name}' }}"));
    let as_resend_key =
        |name| upstream(URL, &format!("[routes.a]\nmethods = 'POST'\nretry.resend_writes_with_header = '{name}'"));
    let payment_ids = "X-Mandate-Id Checkout-Session-Id X-Update-Id X-Conversion-Id X-Hosted-Page-Id X-Author-Id \
                       X-Acceptance-Id X-Accounting-Ref X-Tokenization-Id Payment-Authorization-Id X-Preauth-Id \
                       Host-Transaction-Id";
    for name in payment_ids.split(' ') {
        accepted(as_field("idempotency_key", name));
        accepted(as_field("reference", name));
        accepted(as_resend_key(name));
    }
    let credentials = "X-Session-Id JSESSIONID X-Auth-Token X-AuthToken X-Amz-Security-Token Proxy-Authorization \
                       X-Authentication X-Password X-Passwd X-OAuth2 X-ApiKey X-Client-Secret Checkout-Session-Token \
                       Payment-Authorization X-Hub-Signature-256 X-Credentials X-JWT-Assertion";
    for name in credentials.split(' ') {
        assert_mentions(&refused(as_field("reference", name)), &["credential"]);
    }
    let on_every_call = "Date X-Date X-Amz-Date X-RequestDate X-DateTime User-Agent X-UserAgent X-ApiVersion Host \
                         X-Hostname Content-Type X-Amz-Content-Sha256 Accept-Encoding X-AccountId";
    for name in on_every_call.split(' ') {
        assert_mentions(&refused(as_field("idempotency_key", name)), &["taken for repeats"]);
        assert_mentions(&refused(as_resend_key(name)), &["made twice"]);
    }
}
