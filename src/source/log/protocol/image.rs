//! One row as the log or a snapshot gives it.

/// Each of its values is JSON.
#[derive(Default)]
pub struct Image {
    json: String,
    cells: Vec<Option<(usize, usize)>>,
}

impl Image {
    /// From the JSON of each value that is known. A `null` is SQL's.
    pub fn of<'a>(values: impl Iterator<Item = Option<&'a str>>) -> Self {
        let mut image = Self::default();
        for value in values {
            match value {
                Some(json) => image.push(|out| out.extend((json != "null").then_some(json))),
                None => image.push_missing(),
            }
        }
        image
    }

    /// `None` if the log does not carry the value.
    pub fn json(&self, column: usize) -> Option<&str> {
        self.raw(column).map(|raw| if raw.is_empty() { "null" } else { raw })
    }

    pub fn is_json_null(&self, column: usize) -> bool {
        self.raw(column) == Some("null")
    }

    /// A copy, with the values of `old` for those that it lacks.
    pub fn completed_by(&self, old: Option<&Self>) -> Self {
        let mut whole = Self::with_capacity(self.cells.len());
        for at in 0..self.cells.len() {
            match self.raw(at).or_else(|| old?.raw(at)) {
                Some(raw) => whole.push(|out| out.push_str(raw)),
                None => whole.push_missing(),
            }
        }
        whole
    }

    /// A copy of the `kept` columns alone, with one more value given as JSON.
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

    /// Whether `other` has each value that this has.
    pub fn is_part_of(&self, other: &Self) -> bool {
        (0..self.cells.len()).all(|at| self.raw(at).is_none_or(|raw| other.raw(at) == Some(raw)))
    }

    /// Empty for SQL's NULL.
    fn raw(&self, column: usize) -> Option<&str> {
        let (start, end) = (*self.cells.get(column)?)?;
        Some(&self.json[start..end])
    }

    pub fn with_capacity(cells: usize) -> Self {
        Self { json: String::with_capacity(16 * cells), cells: Vec::with_capacity(cells) }
    }

    pub fn size(&self) -> usize {
        self.json.capacity() + size_of_val(&self.cells[..])
    }

    pub fn clear(&mut self) {
        self.json.clear();
        self.cells.clear();
    }

    /// For SQL's NULL, `write` adds nothing.
    pub fn push(&mut self, write: impl FnOnce(&mut String)) {
        let start = self.json.len();
        write(&mut self.json);
        self.cells.push(Some((start, self.json.len())));
    }

    pub fn push_missing(&mut self) {
        self.cells.push(None);
    }
}
