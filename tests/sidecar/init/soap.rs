//! One SOAP address takes payments, queries and refunds, and any of them may be wrapped for MTOM.

use super::{doubts, init, uncommented};
use crate::support::*;

const MTOM: &str = "Content-Type: multipart/related; type=\"application/xop+xml\";start=\"<http://tempuri.org/0>\";\
                    boundary=\"uuid:7e1f+id=1\";start-info=\"text/xml\"";

/// Starts a gateway, and a sidecar with the file's settings switched on, except shadow mode.
fn start() -> (Gateway, Sidecar) {
    let gateway = Gateway::http();
    let file = uncommented(&init(&["soap", "--url", &gateway.url()])).replace("breaker.mode", "# breaker.mode");
    (gateway, Sidecar::start_in(Folder::with_config(file)))
}

fn envelope(body: &str) -> String {
    format!("<s:Envelope xmlns:s=\"http://schemas.xmlsoap.org/soap/envelope/\"><s:Body>{body}</s:Body></s:Envelope>")
}

fn operation(name: &str, order: usize) -> String {
    envelope(&format!("<{name}><OrderId>A-{order}</OrderId></{name}>"))
}

/// Wraps an envelope in the way that .NET's WCF does.
fn wrapped(envelope: &str) -> String {
    let head = "Content-ID: <http://tempuri.org/0>\r\nContent-Transfer-Encoding: 8bit\r\n\
                Content-Type: application/xop+xml;charset=utf-8;type=\"text/xml\"";
    format!("\r\n--uuid:7e1f+id=1\r\n{head}\r\n\r\n{envelope}\r\n--uuid:7e1f+id=1--\r\n")
}

#[test]
fn client_faults_in_mtom_open_no_circuit_and_leave_no_doubt() {
    let (gateway, sidecar) = start();
    for (order, code) in ["Client"; 6].into_iter().chain(["Server"]).enumerate() {
        let fault = envelope(&format!("<s:Fault><faultcode>s:{code}</faultcode></s:Fault>"));
        gateway.once(Reply::new(500, &[MTOM], wrapped(&fault)));
        assert_eq!(sidecar.call(request("POST /ws", &[], operation("Authorize", order))).status(), 500);
    }
    wait_until("one failure alone", || sidecar.counts("soap") == [6, 1, 0, 0]);
    wait_until("one doubt alone", || matches!(&doubts(&sidecar)[..], [doubt] if doubt["reference"] == "A-6"));
}

#[test]
fn a_request_in_mtom_has_its_key_and_its_reference() {
    let (gateway, sidecar) = start();
    let pay = || sidecar.call(request("POST /ws", &[MTOM], wrapped(&operation("Authorize", 1))));
    gateway.once(Reply::status(500));
    assert_eq!(pay().status(), 500);
    assert_eq!(wait_for("the doubt", || doubts(&sidecar).pop())["reference"], "A-1");
    assert_eq!(pay().status(), 409);
    assert_eq!(gateway.requests().len(), 1);
}

#[test]
fn queries_and_refunds_flow_while_repeated_payments_are_refused() {
    let (gateway, sidecar) = start();
    let call = |name| {
        let action = format!("SOAPAction: \"http://gateway.example/{name}\"");
        sidecar.call(request("POST /ws", &[&action], operation(name, 1))).status()
    };
    assert_eq!(["Authorize", "Authorize", "Query", "Query", "Refund"].map(call), [200, 409, 200, 200, 200]);

    gateway.in_turn([Reply::default().reset(), Reply::status(200), Reply::status(500)]);
    assert_eq!(["Query", "Refund"].map(call), [200, 500]);
    let doubt = wait_for("the doubt", || doubts(&sidecar).pop());
    assert_eq!([&doubt["route"], &doubt["reference"]], ["soap_refund", "A-1"]);
    assert_eq!(doubts(&sidecar).len(), 1);
}
