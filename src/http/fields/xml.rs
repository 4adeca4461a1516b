//! Reads values from XML by paths of local names, which start at the root. A `*` step matches any element.

use std::fmt;
use std::str::FromStr;

use encoding_rs::Encoding;
use quick_xml::escape::resolve_xml_entity;
use quick_xml::events::{BytesStart, Event};
use quick_xml::name::QName;
use quick_xml::{Reader, XmlVersion};

const MAX_STEPS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct XmlPath {
    elements: Vec<String>,
    attribute: Option<String>,
}

impl FromStr for XmlPath {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let (elements, attribute) = match typed.split_once('@') {
            Some((elements, attribute)) => (elements.strip_suffix('/').unwrap_or(elements), Some(attribute)),
            None => (typed, None),
        };
        let steps = elements.strip_prefix('/').unwrap_or(elements).split('/');
        if steps.clone().count() > MAX_STEPS {
            return Err(format!("too long: a path has at most {MAX_STEPS} elements"));
        }
        let elements = steps.map(|step| if step == "*" { Ok(step.into()) } else { local_name(step) });
        Ok(Self { elements: elements.collect::<Result<_, _>>()?, attribute: attribute.map(local_name).transpose()? })
    }
}

/// Checks a name from the file and removes its namespace prefix, since each sender chooses its own prefixes.
fn local_name(typed: &str) -> Result<String, &'static str> {
    let name = typed.split_once(':').map_or(typed, |(_, name)| name);
    let is_letter = |letter: char| !letter.is_ascii() || letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    if name.is_empty() || name.starts_with('.') || !name.chars().all(is_letter) {
        return Err("expected each element's name from the root: write it as in \"Envelope/Body/order/@id\"");
    }
    Ok(name.to_owned())
}

impl fmt::Display for XmlPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.elements.join("/"))?;
        self.attribute.iter().try_for_each(|name| write!(formatter, "/@{name}"))
    }
}

impl XmlPath {
    /// Returns every text or attribute value that the path matches, or `None` if the document doesn't parse.
    pub(super) fn values(&self, document: &str) -> Option<Vec<String>> {
        let mut reader = Reader::from_str(document);
        reader.config_mut().expand_empty_elements = true;
        reader.config_mut().allow_dangling_amp = true;
        // `depth` counts the open elements, and `on_path` counts how many of them, from the root, match the path.
        let (mut depth, mut on_path) = (0, 0);
        // This collects a matching element's text. It is discarded if the element holds another or a declared entity.
        let mut text: Option<String> = None;
        let mut found = Vec::new();
        loop {
            match (reader.read_event().ok()?, &mut text) {
                (Event::Start(element), _) => {
                    let is_wanted = |step: &String| step == "*" || step == element.local_name().as_ref();
                    if on_path == depth && self.elements.get(depth).is_some_and(is_wanted) {
                        on_path += 1;
                    }
                    depth += 1;
                    text = None;
                    if on_path == depth && depth == self.elements.len() {
                        match &self.attribute {
                            Some(name) => found.extend(attribute(&element, name)),
                            None => text = Some(String::new()),
                        }
                    }
                }
                (Event::End(_), _) => {
                    found.extend(text.take().map(|text| text.trim_ascii().to_owned()));
                    depth = depth.checked_sub(1)?;
                    on_path = on_path.min(depth);
                }
                (Event::Text(part), Some(text)) => *text += &part.xml10_content(),
                (Event::CData(part), Some(text)) => *text += &part.xml10_content(),
                (Event::GeneralRef(reference), Some(so_far)) => {
                    match (reference.resolve_char_ref(), resolve_xml_entity(&reference)) {
                        (Ok(Some(letter)), _) => so_far.push(letter),
                        (_, Some(predefined)) => *so_far += predefined,
                        _ => text = None,
                    }
                }
                (Event::Eof, _) => return (depth == 0).then_some(found),
                _ => {}
            }
        }
    }
}

fn attribute(element: &BytesStart<'_>, name: &str) -> Option<String> {
    let is_named = |key: QName<'_>| key.local_name().as_ref() == name && key.as_namespace_binding().is_none();
    let found = element.attributes().with_checks(false).map_while(Result::ok).find(|found| is_named(found.key))?;
    Some(found.normalized_value(XmlVersion::Implicit1_0).ok()?.into_owned())
}

/// Returns the character set that the document's `<?xml ... ?>` declaration names.
pub fn declared_charset(document: &[u8]) -> Option<&'static Encoding> {
    let document = Some(document.trim_ascii_start()).filter(|document| document.starts_with(b"<?xml"))?;
    let declaration = str::from_utf8(&document[..=memchr::memchr(b'>', document)?]).ok()?;
    let Ok(Event::Decl(declaration)) = Reader::from_str(declaration).read_event() else { return None };
    Encoding::for_label(declaration.encoding()?.ok()?.as_bytes())
}
