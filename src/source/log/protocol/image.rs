//! A row image: the values of one row before or after a change, or as a snapshot read it, each encoded as JSON.
//!
//! A column is in one of three states: it has a value, it is SQL NULL, or it is missing because the log omitted it.

#[derive(Default)]
pub struct Image {
    json: String,
    /// Each column's byte range in `json`: empty for SQL NULL, `None` if the value is missing.
    cells: Vec<Option<(usize, usize)>>,
    /// By column, the few values that an undo could not restore from their JSON.
    verbatim: Vec<(usize, Verbatim)>,
}

#[derive(Clone, PartialEq)]
pub enum Verbatim {
    /// A JSON column's text, with its white space.
    Json(String),
    /// As in `Value::Native`.
    Native(String),
}

impl Image {
    /// Builds an image from each column's JSON. `None` is a missing value, and `null` is SQL NULL.
    pub fn from_json<'a>(values: impl Iterator<Item = Option<&'a str>>) -> Self {
        let mut image = Self::default();
        for value in values {
            match value {
                Some(json) => image.push(|out| out.extend((json != "null").then_some(json))),
                None => image.push_missing(),
            }
        }
        image
    }

    /// Returns the column's JSON (`null` for SQL NULL), or `None` if the value is missing.
    pub fn json(&self, column: usize) -> Option<&str> {
        self.raw(column).map(|raw| if raw.is_empty() { "null" } else { raw })
    }

    pub fn is_json_null(&self, column: usize) -> bool {
        self.raw(column) == Some("null")
    }

    /// Returns a copy whose missing values are taken from `old`.
    pub fn filled_from(&self, old: Option<&Self>) -> Self {
        let mut whole = Self::with_capacity(self.cells.len());
        for at in 0..self.cells.len() {
            match self.raw(at).or_else(|| old?.raw(at)) {
                Some(raw) => whole.push(|out| out.push_str(raw)),
                None => whole.push_missing(),
            }
            let source = if self.raw(at).is_some() { Some(self) } else { old };
            whole.verbatim.extend(source.and_then(|it| it.verbatim(at)).map(|it| (at, it.clone())));
        }
        whole
    }

    /// Returns a copy that has only the `kept` columns, with `column` set to `json`.
    pub fn reduced_to(&self, kept: &[usize], (column, json): (usize, &str)) -> Self {
        let mut reduced = Self::with_capacity(self.cells.len());
        for at in 0..self.cells.len() {
            match self.raw(at).filter(|_| kept.contains(&at)) {
                _ if at == column => reduced.push(|out| out.extend((json != "null").then_some(json))),
                Some(raw) => reduced.push(|out| out.push_str(raw)),
                None => reduced.push_missing(),
            }
        }
        reduced
    }

    /// Returns whether every value that is present in this image is the same in `other`.
    pub fn is_subset_of(&self, other: &Self) -> bool {
        (0..self.cells.len()).all(|at| self.raw(at).is_none_or(|raw| other.raw(at) == Some(raw)))
    }

    fn raw(&self, column: usize) -> Option<&str> {
        let (start, end) = (*self.cells.get(column)?)?;
        Some(&self.json[start..end])
    }

    pub fn with_capacity(cells: usize) -> Self {
        Self { json: String::with_capacity(16 * cells), cells: Vec::with_capacity(cells), verbatim: Vec::new() }
    }

    pub fn size(&self) -> usize {
        self.json.capacity() + size_of_val(&self.cells[..])
    }

    pub fn clear(&mut self) {
        self.json.clear();
        self.cells.clear();
        self.verbatim.clear();
    }

    /// Appends a column whose JSON `write` produces. Writing nothing means SQL NULL.
    pub fn push(&mut self, write: impl FnOnce(&mut String)) {
        let start = self.json.len();
        write(&mut self.json);
        self.cells.push(Some((start, self.json.len())));
    }

    /// Adds the exact form of the column that was pushed last.
    pub fn set_verbatim(&mut self, verbatim: Verbatim) {
        self.verbatim.push((self.cells.len() - 1, verbatim));
    }

    pub fn verbatim(&self, column: usize) -> Option<&Verbatim> {
        self.verbatim.iter().find(|(at, _)| *at == column).map(|(_, verbatim)| verbatim)
    }

    pub fn push_missing(&mut self) {
        self.cells.push(None);
    }
}
