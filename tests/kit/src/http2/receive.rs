//! The thread that reads a connection's frames into its state. It panics on anything malformed.

use std::io::{self, BufReader, Read};

use httlib_hpack::Decoder;

use super::Connection;
use super::connection::State;
use super::frame::{self, Frame, number};
use super::stream::StreamState;

/// The connection's window is topped up each time that this many bytes have come.
const CREDIT_STEP: usize = 1 << 24;

pub fn run(connection: &Connection) {
    read_frames(connection).ok();
    let mut state = connection.0.state.lock();
    state.is_closed = true;
    wake_all(connection, &state);
}

fn read_frames(connection: &Connection) -> io::Result<()> {
    let (mut source, mut decoder) = (BufReader::with_capacity(1 << 16, &connection.0.transport), Decoder::default());
    if connection.0.is_gateway {
        let mut preface = [0; frame::PREFACE.len()];
        source.read_exact(&mut preface)?;
        assert_eq!(preface, frame::PREFACE, "not HTTP/2: {}", preface.escape_ascii());
    }
    let (mut owed, mut newest) = (0, 0);
    loop {
        let mut frame = Frame::read(&mut source)?;
        drop(connection.0.running.read());
        let mut fields = Vec::new();
        match frame.kind {
            frame::HEADERS => fields = read_block(&mut frame, &mut source, &mut decoder)?,
            frame::DATA => owed += frame.payload.len(),
            frame::SETTINGS if !frame.has(frame::ACK) => connection.write(&frame::encode(frame.kind, 1, 0, &[])),
            frame::PING if !frame.has(frame::ACK) => connection.write(&frame::encode(frame.kind, 1, 0, &frame.payload)),
            _ => {}
        }
        if owed >= CREDIT_STEP {
            connection.write(&frame::credit(0, std::mem::take(&mut owed)));
        }

        let mut state = connection.0.state.lock();
        if connection.0.is_gateway && frame.kind == frame::HEADERS && frame.stream > newest {
            newest = frame.stream;
            state.streams.insert(newest, StreamState::default());
            state.unaccepted.push_back(newest);
            connection.0.changed.notify_all();
        }
        if frame.stream == 0 {
            apply_to_connection(&mut state, &frame);
            wake_all(connection, &state);
        } else if let Some(stream) = state.streams.get_mut(&frame.stream) {
            apply_to_stream(stream, &frame, fields);
            stream.changed.notify_all();
        }
    }
}

fn read_block(first: &mut Frame, source: &mut impl Read, decoder: &mut Decoder) -> io::Result<Vec<(String, String)>> {
    while !first.has(frame::END_HEADERS) {
        let next = Frame::read(source)?;
        assert_eq!((next.kind, next.stream), (frame::CONTINUATION, first.stream));
        first.flags |= next.flags;
        first.payload.extend(next.payload);
    }
    let mut fields = Vec::new();
    decoder.decode(&mut first.payload, &mut fields).unwrap();
    let latin1 = |bytes: Vec<u8>| bytes.into_iter().map(char::from).collect();
    Ok(fields.into_iter().map(|(name, value, _)| (latin1(name), latin1(value))).collect())
}

fn apply_to_connection(state: &mut State, frame: &Frame) {
    let payload = &frame.payload;
    match frame.kind {
        frame::SETTINGS => {
            state.settings.get_or_insert_default().extend(payload.chunks(6).map(|pair| (pair[1], number(&pair[2..]))));
        }
        frame::PING if frame.has(frame::ACK) => state.pongs += 1,
        frame::PING => state.pings += 1,
        frame::GOAWAY => state.goaway = Some((number(payload), number(&payload[4..]).into())),
        frame::WINDOW_UPDATE => state.credit += i64::from(number(payload)),
        kind => panic!("a frame of kind {kind} has no stream"),
    }
}

fn apply_to_stream(stream: &mut StreamState, frame: &Frame, mut fields: Vec<(String, String)>) {
    let message = &mut stream.message;
    match frame.kind {
        frame::RST_STREAM => return stream.reset = stream.reset.or(Some(number(&frame.payload).into())),
        frame::WINDOW_UPDATE => return stream.credit += i64::from(number(&frame.payload)),
        _ if message.whole => panic!("a frame of kind {} came after the end of {message:?}", frame.kind),
        frame::DATA => message.body.extend_from_slice(&frame.payload),
        frame::HEADERS if message.line.is_empty() => {
            let mut take = |name| fields.iter().position(|(other, _)| other == name).map(|at| fields.remove(at).1);
            message.line = match take(":status") {
                Some(status) if status.starts_with('1') => return stream.interim.push(status.parse().unwrap()),
                Some(status) => format!("HTTP/2 {status}"),
                None => format!("{} {} HTTP/2", take(":method").unwrap(), take(":path").unwrap()),
            };
            message.headers = fields;
            stream.ended_with_head = frame.has(frame::END_STREAM);
        }
        frame::HEADERS => message.trailers = fields,
        kind => panic!("a frame of kind {kind} came on a stream"),
    }
    message.whole = frame.has(frame::END_STREAM);
}

fn wake_all(connection: &Connection, state: &State) {
    connection.0.changed.notify_all();
    for stream in state.streams.values() {
        stream.changed.notify_all();
    }
}
