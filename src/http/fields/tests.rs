use std::io::Read;

use flate2::Compression;
use flate2::read::{DeflateEncoder, GzEncoder, ZlibEncoder};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Uri};
use proptest::prelude::*;
use serde_json::Value;

use super::body::MAX_BYTES;
use super::{Absent, Field, Message, fuzz_fields};

const GZIP: &[(&str, &str)] = &[("content-encoding", "gzip")];
const DEFLATE: &[(&str, &str)] = &[("content-encoding", "deflate")];

fn json(pointer: &str) -> Field {
    Field::Json(pointer.parse().unwrap())
}

fn xml(path: &str) -> Field {
    Field::Xml(path.parse().unwrap())
}

fn form(name: &str) -> Field {
    Field::Form(name.to_owned())
}

fn with(headers: &[(&'static str, &str)], field: &Field, body: impl AsRef<[u8]>) -> Vec<String> {
    let headers = headers.iter().map(|&(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    Message::new(&headers, None, body.as_ref()).all(field).collect()
}

fn all(field: &Field, body: impl AsRef<[u8]>) -> Vec<String> {
    with(&[], field, body)
}

fn read(mut encoder: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoder.read_to_end(&mut bytes).unwrap();
    bytes
}

fn gzip(body: impl AsRef<[u8]>) -> Vec<u8> {
    read(GzEncoder::new(body.as_ref(), Compression::fast()))
}

/// Returns a body of each kind that holds the value, with the field that names the value there.
fn bodies(value: &str) -> [(Field, String); 4] {
    let escaped = quick_xml::escape::escape(value);
    [
        (json("/a/id"), serde_json::json!({ "a": { "before": 1, "id": value } }).to_string()),
        (form("a[id]"), form_urlencoded::Serializer::new(String::new()).append_pair("a[id]", value).finish()),
        (xml("a/id"), format!("<s:a><id>{escaped}</id></s:a>")),
        (xml("a/@id"), format!("<a id=\"{escaped}\"/>")),
    ]
}

#[test]
fn the_head_gives_the_first_value_that_is_not_empty() {
    let mut headers = HeaderMap::new();
    for value in [&b""[..], b" n\xba 1 ", b"2"] {
        headers.append("order", HeaderValue::from_bytes(value).unwrap());
    }
    let uri = Uri::from_static("//v2//cob/a%2Fb+%C3%A7/?xorder=0&order&order=a+b%26%3D&order=2");
    let first = |field| Message::new(&headers, Some(&uri), b"").first(&field);
    assert_eq!(first(Field::Header("Order".parse().unwrap())).unwrap(), "nº 1");
    assert_eq!(first(Field::Query("order".to_owned())).unwrap(), "a b&=");
    assert_eq!([first(Field::Path(2)), first(Field::Path(3))], [Some("a/b+ç".to_owned()), None]);
    assert_eq!(Message::new(&headers, None, b"").first(&Field::Path(0)), None);
}

#[test]
fn json_is_read_by_pointer_and_numbers_keep_their_text() {
    let body = r#" {"\ud800": 1e999, "a/b": {"~1": "\u00e7\"\ud83d\ude00"}, "\u0069d" : 12345678901234567891 ,
        "0": "zero", "list": [{"n": 1.50}, 1e999, {"n": null}, {"n": [1]}, {"n": true}, {"n": ""}]} "#;
    let cases: [(_, &[&str]); 8] = [
        ("/a~1b/~01", &["ç\"😀"]),
        ("/id", &["12345678901234567891"]),
        ("/0", &["zero"]),
        ("/list/*/n", &["1.50", "true", ""]),
        ("/*/4/n", &["true"]),
        ("/list", &[]),
        ("/n", &[]),
        ("/id/0", &[]),
    ];
    for (pointer, values) in cases {
        assert_eq!(all(&json(pointer), body), values, "{pointer}");
    }
}

#[test]
fn xml_is_read_by_local_names_and_expands_no_declared_entity() {
    let body = r#"<?xml version="1.0"?><!DOCTYPE e [<!ENTITY x "boom"><!ENTITY y "&x;&x;">]>
        <s:e xmlns:s="urn:s"><other><id>no</id> R&D &y;</other>
          <id xmlns:n="urn:n" s:n="1&amp;&#50;"> a &lt;<!-- no --><![CDATA[<&amp;>]]>&#xE7; </id>
          <id n="&y;">&y;</id><id>a<card>4242</card>b</id><t:id n='3'/></s:e>"#;
    assert_eq!(all(&xml("e/id"), body), ["a <<&amp;>ç", ""]);
    assert_eq!(all(&xml("e/id/@n"), body), ["1&2", "3"]);
    assert_eq!(all(&xml("*/*/id"), body), ["no"]);
    assert!(all(&xml("id"), body).is_empty() && all(&xml("e"), body).is_empty());
}

#[test]
fn a_form_may_have_raw_or_encoded_brackets_but_is_never_part_of_another_body() {
    assert_eq!(all(&form("a[id]"), "a[id]=1+%2B&b=2&a%5bid%5D=100%=\r\n"), ["1 +", "100%="]);
    for body in [r#"{"url": "/?a&id=1", "card": "4242"}"#, "<a>&id=1</a>", "--part\r\n\r\n&id=1"] {
        assert!(all(&form("id"), body).is_empty());
    }
}

#[test]
fn a_body_that_does_not_parse_has_no_field() {
    for body in [r#"{"id": "1""#, r#"{"id": "1"} x"#, r#"{"id": "1", "b": [}"#, "\"id\"", ""] {
        assert!(all(&json("/id"), body).is_empty(), "{body}");
    }
    for body in ["<a><id>1</id>", "<a><id>1</id></b>", "<a><id>1</id></a></a>", ""] {
        assert!(all(&xml("a/id"), body).is_empty(), "{body}");
    }
    let (zipped, zlib) = (gzip("id=12345"), read(ZlibEncoder::new(&b"id=12345"[..], Compression::none())));
    assert!((0..zipped.len()).all(|end| with(GZIP, &form("id"), &zipped[..end]).is_empty()));
    assert!((0..zlib.len()).all(|end| with(DEFLATE, &form("id"), &zlib[..end]).is_empty()));
    assert!(with(&[("content-encoding", "gzip, gzip")], &form("id"), gzip(zipped)).is_empty());
    assert!(with(&[("content-encoding", "br")], &form("id"), "id=1").is_empty());
}

#[test]
fn a_declared_character_set_is_followed_and_stray_bytes_stay_distinct() {
    let typed = |charset| [("content-type", charset)];
    assert_eq!(with(&typed("text/plain; Charset=\"Shift_JIS\""), &form("id"), "id=%93%FA"), ["日"]);
    assert_eq!(with(&typed("application/json;charset=windows-1251"), &json("/id"), b"{\"id\":\"\xdf\"}"), ["Я"]);
    assert_eq!(all(&xml("a"), b"<?xml version='1.0' encoding='GBK'?><a>\xc8\xd5</a>"), ["日"]);
    assert_eq!(all(&xml("a"), "<?xml version='1.0' encoding='utf-16'?><a>ç</a>"), ["ç"]);
    assert_eq!(with(&typed("text/xml; charset=latin1"), &xml("a"), "\u{feff}<a>ç</a>"), ["ç"]);
    assert_eq!(all(&form("id"), "id=%E9&id=%E8%C3%A7"), ["é", "èç"]);
}

#[test]
fn only_the_root_part_of_a_multipart_body_is_read() {
    let part = |head: &str, content: &str| format!("--b=1\r\n{head}\r\n{content}\r\n");
    let attachment = part("Content-ID: <file>\r\n", "<a>attached</a>\r\n--b=12\r\n&a=1");
    let latin = "Content-Type: text/xml;\r\n charset=latin1\r\nContent-Transfer-Encoding: quoted-printable\r\n";
    let cases = [
        ("", part("", "<a>€</a>") + &attachment),
        ("start=\"<root>\"", attachment.clone() + &part("content-id:\r\n\t<root>\r\n", "<a>€</a>")),
        ("START=root", attachment.clone() + &part("Content-Id: <root>\r\n", "<a>€</a>")),
        ("start=\"<other>\"", part("Content-ID: <root>\r\n", "<a>€</a>").replace('\r', "")),
        ("", part("Content-Transfer-Encoding: BASE64\r\n", "PGE+4oKs\r\nPC9hPg==")),
        ("charset=utf-8", part(latin, "<a b=3D'%3C'>=80<=\r\n/a>")),
    ];
    for (parameter, parts) in cases {
        let content_type = format!("Multipart/Related; type=text/xml; boundary=\"b=1\"; {parameter}");
        let headers = [("content-type", &*content_type), GZIP[0]];
        let body = format!("A preamble &a=1\r\n{parts}--b=1--");
        assert_eq!(with(&headers[..1], &xml("a"), &body), ["€"], "{body}");
        assert_eq!(with(&headers, &xml("a"), gzip(&body)), ["€"], "{body}");
        assert!(with(&headers[..1], &form("a"), &body).is_empty(), "{body}");
        for end in 0..body.len() {
            fuzz_fields(&[format!("/a\n/?a\n{content_type}\n\n").as_bytes(), &body.as_bytes()[..end]].concat());
        }
    }
}

#[test]
fn a_root_part_may_be_utf_16_and_an_unknown_transfer_encoding_is_unreadable() {
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("multipart/related;boundary=b"))]);
    let read = |body: &[u8]| Message::new(&headers, None, body).first_of(&[xml("a")]);
    assert_eq!(read(b"--b\r\n\r\n<\0a\0>\0x\0<\0/\0a\0>\0\r\n--b--\r\n").unwrap(), "x");
    assert_eq!(read(b"<a>mislabelled</a>").unwrap(), "mislabelled");
    assert_eq!(read(b"--b\r\nContent-Transfer-Encoding: x\r\n\r\n<a>x</a>\r\n--b--"), Err(Absent::BodyUnreadable));
}

#[test]
fn a_body_is_read_up_to_the_limit_whether_compressed_or_not() {
    for (size, values) in [(MAX_BYTES, &["1"][..]), (MAX_BYTES + 1, &[])] {
        let body = format!("id=1&{}", "a".repeat(size - 5));
        assert_eq!(all(&form("id"), &body), values);
        assert_eq!(with(GZIP, &form("id"), gzip(body)), values);
    }
}

#[test]
fn a_gzip_bomb_is_not_expanded() {
    let mebibyte = read(GzEncoder::new(&vec![b' '; 1 << 20][..], Compression::best()));
    let bomb = [gzip("{\"id\": 1}"), mebibyte.repeat(900)].concat();
    assert!(bomb.len() < MAX_BYTES);
    assert!(with(GZIP, &json("/id"), bomb).is_empty());
}

#[test]
fn deep_nesting_needs_no_stack() {
    let nested = |open: &str, close: &str| open.repeat(140_000) + &close.repeat(140_000);
    let read = move || {
        assert_eq!(all(&json("/id"), format!("{{\"a\": {}, \"id\": 1}}", nested("[", "]"))), ["1"]);
        assert!(all(&json(&"/*".repeat(32)), nested("[", "]")).is_empty());
        assert_eq!(all(&xml("a/id"), format!("<a>{}<id>1</id></a>", nested("<a>", "</a>"))), ["1"]);
    };
    std::thread::Builder::new().stack_size(128 << 10).spawn(read).unwrap().join().unwrap();
}

fn documents() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![Just(Value::Null), any::<i64>().prop_map(Value::from), "\\PC{0,4}".prop_map(Value::from)];
    leaf.prop_recursive(3, 30, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec(("[01/~]", inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(crate::policy::seeded())]

    #[test]
    fn a_value_reads_the_same_however_it_is_sent(value in "[a-z]\\PC{0,20}[a-z]") {
        for (field, body) in bodies(&value) {
            let marked = format!("\u{feff}{body}");
            let utf_16 = |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
            let forms: [(&[_], Vec<u8>); 9] = [
                (&[], body.clone().into()),
                (&[], marked.clone().into()),
                (&[], utf_16(&body, u16::to_le_bytes)),
                (&[], utf_16(&body, u16::to_be_bytes)),
                (&[], utf_16(&marked, u16::to_be_bytes)),
                (GZIP, gzip(utf_16(&marked, u16::to_le_bytes))),
                (&[("content-encoding", "identity, X-Gzip")], [gzip(&body[..1]), gzip(&body[1..])].concat()),
                (DEFLATE, read(ZlibEncoder::new(body.as_bytes(), Compression::fast()))),
                (DEFLATE, read(DeflateEncoder::new(body.as_bytes(), Compression::fast()))),
            ];
            for (headers, sent) in forms {
                prop_assert_eq!(with(headers, &field, sent), [&*value]);
            }
        }
    }

    #[test]
    fn a_pointer_finds_what_it_does_in_the_parsed_document(document in documents()) {
        let steps = ["/0", "/1", "/~0", "/~1"];
        let pairs = steps.iter().flat_map(|first| steps.map(|second| format!("{first}{second}")));
        for pointer in pairs.chain(steps.map(str::to_owned)) {
            let expected = match document.pointer(&pointer) {
                Some(Value::String(text)) => vec![text.clone()],
                Some(Value::Number(number)) => vec![number.to_string()],
                _ => vec![],
            };
            prop_assert_eq!(all(&json(&pointer), format!("{document:#}")), expected);
        }
    }

    #[test]
    fn no_bytes_cause_a_panic_or_a_value_out_of_proportion(
        noise in prop::collection::vec(any::<u8>(), 0..40),
        markup in "(<|>|</|/>|a|id|=|\"|&|#|;|<\\?xml |\\?>|<!DOCTYPE |<!\\[CDATA\\[|]]>|<!--|\\[|]|\\{|}|:|,|\\\\|%|ç){0,20}",
        (start, length) in (0..40usize, 0..4usize),
    ) {
        for (field, body) in bodies("value") {
            let damaged = |part: &[u8]| {
                let (before, after) = body.as_bytes().split_at(start.min(body.len()));
                [before, part, after.get(length..).unwrap_or_default()].concat()
            };
            for sent in [noise.clone(), markup.clone().into(), damaged(&noise), damaged(markup.as_bytes())] {
                prop_assert!(all(&field, &sent).concat().len() <= 3 * sent.len());
                prop_assert_eq!(with(GZIP, &field, gzip(&sent)), all(&field, &sent));
                prop_assert!(with(GZIP, &field, &sent).is_empty());
                prop_assert!(with(DEFLATE, &field, &sent).concat().len() <= 3 * MAX_BYTES);
            }
        }
    }
}
