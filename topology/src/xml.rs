//! Reads XML into elements that know their place in the file.
//!
//! People edit these files by hand. So a blank line may come before `<?xml`, a comment may hold `--`, and case does
//! not matter. A strict parser, such as roxmltree, would refuse the first two.

use std::str::FromStr;

use quick_xml::events::{BytesStart, Event};

use crate::machine::{MAX_GPUS, Machine};

const MAX_DEPTH: usize = 64;
/// CPUs, switches, slots and devices. Readers look through them for each new one.
const MAX_NODES: usize = 4096;

/// The byte at which a text is wrong, and how.
pub(crate) type Result<T> = std::result::Result<T, (usize, String)>;

#[derive(Default)]
pub(crate) struct Element {
    pub name: String,
    pub text: String,
    pub children: Vec<Element>,
    attributes: Vec<(String, String)>,
    offset: usize,
}

pub(crate) fn root(text: &str) -> Result<Element> {
    if let Some(offset) = text.find('\0') {
        return Err((offset, "the file is not UTF-8 text: save it as that".into()));
    }
    let (mut reader, mut open) = (quick_xml::Reader::from_str(text), vec![Element::default()]);
    reader.config_mut().expand_empty_elements = true;
    loop {
        let offset = reader.buffer_position() as usize;
        let event =
            reader.read_event().map_err(|error| (reader.error_position() as usize, error.to_string()))?;
        let depth = open.len() - 1;
        match event {
            Event::Start(_) if depth == MAX_DEPTH => {
                return Err((offset, format!("nesting is over {depth} deep")));
            }
            Event::Start(_) if depth == 0 && !open[0].children.is_empty() => {
                return Err((offset, "a second topology starts here".into()));
            }
            Event::Start(start) => open.push(Element::new(&start, offset)?),
            Event::End(_) => {
                let closed = open.pop().expect("the reader has matched the tags");
                open[depth - 1].children.push(closed);
            }
            Event::Text(text) => open[depth].text.push_str(&String::from_utf8_lossy(&text)),
            Event::Eof if depth > 0 => {
                return Err(open[depth].fault("is never closed: the file may be cut short"));
            }
            Event::Eof => return open[0].children.pop().ok_or((0, "the file holds no XML".into())),
            _ => {}
        }
    }
}

impl Element {
    /// One that is in no file. An attribute with no value is left out.
    pub fn made_up<const N: usize>(name: &str, attributes: [(&str, String); N], child: Option<Self>) -> Self {
        let attributes =
            attributes.into_iter().filter(|it| !it.1.is_empty()).map(|(name, value)| (name.into(), value));
        Self {
            name: name.into(),
            attributes: attributes.collect(),
            children: child.into_iter().collect(),
            ..Self::default()
        }
    }

    fn new(start: &BytesStart, offset: usize) -> Result<Self> {
        const MAX_ATTRIBUTES: usize = 64;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut element =
            Self { name: text(start.name().as_ref()).to_lowercase(), offset, ..Self::default() };
        for attribute in start.attributes() {
            let attribute = attribute.map_err(|error| element.fault(format!("is damaged: {error}")))?;
            let value =
                attribute.unescape_value().map_err(|error| element.fault(format!("is damaged: {error}")))?;
            element.attributes.push((text(attribute.key.as_ref()), value.trim().into()));
            if element.attributes.len() > MAX_ATTRIBUTES {
                return Err(element.fault(format!("has over {MAX_ATTRIBUTES} attributes")));
            }
        }
        Ok(element)
    }

    pub fn fault(&self, text: impl std::fmt::Display) -> (usize, String) {
        (self.offset, format!("<{}> {text}", self.name.escape_debug()))
    }

    pub fn named(&self, name: &'static str) -> impl Iterator<Item = &Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    /// Empty if the attribute is missing.
    pub fn get(&self, name: &str) -> &str {
        self.attributes.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value)
    }

    /// `kind` says in words what the value must be.
    pub fn optional<T: FromStr>(&self, name: &str, kind: &str) -> Result<Option<T>> {
        let text = self.get(name);
        let value = (!text.is_empty()).then(|| text.parse()).transpose();
        value.map_err(|_| self.fault(format!("has {name}={text:?}, which is not {kind}")))
    }

    pub fn required<T: FromStr>(&self, name: &str, kind: &str) -> Result<T> {
        self.optional(name, kind)?.ok_or_else(|| self.fault(format!("lacks {name}")))
    }

    /// Called before an element adds to a machine.
    pub fn check_room(&self, machine: &Machine, gpus: usize) -> Result<()> {
        match (machine.nodes.len(), gpus) {
            (MAX_NODES.., _) => Err(self.fault(format!("is past the limit of {MAX_NODES} devices"))),
            (_, gpus) if gpus > MAX_GPUS => Err(self.fault(format!("is past the limit of {MAX_GPUS} GPUs"))),
            _ => Ok(()),
        }
    }
}
