//! Reads a pickle of protocol 2 to 5 into plain objects. A call is recorded, never made.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, Read};
use std::num::TryFromIntError;

use super::heap::{Heap, Id, NewObject, Object};
use super::memo::Memo;
use super::objects::Pickle;
use crate::limits::{Limit, NAME_BYTES, PICKLE_BYTES};

/// Longer text cannot be a name, so it is skipped rather than held.
const MAX_TEXT_BYTES: u64 = 1 << 16;
/// The most bytes that one opcode adds to the stack, the marks or the memo.
const STEP_BYTES: usize = 16;
/// What counts against the limit for an object, and for each of its items. Both allow for the spare room of a `Vec`.
const OBJECT_BYTES: usize = 32;
const ITEM_BYTES: usize = 8;

/// Classes that are filled as a `dict` is.
const DICTS: [&str; 2] = ["collections.OrderedDict", "collections.defaultdict"];

fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

/// Reads one pickle, and leaves `input` just after it.
pub(super) fn read(input: &mut impl BufRead) -> io::Result<Pickle> {
    read_within(input, PICKLE_BYTES)
}

/// As [`read`], with another `limit` on the memory that the objects take.
pub(super) fn read_within(input: &mut impl BufRead, limit: Limit) -> io::Result<Pickle> {
    let mut machine = Machine {
        input,
        objects: Heap::default(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Memo::default(),
        modules: HashSet::new(),
        states: HashMap::new(),
        bytes: 0,
    };
    loop {
        match machine.number(1)? as u8 {
            b'.' => {
                return Ok(Pickle {
                    root: machine.pop()?,
                    objects: machine.objects,
                    modules: machine.modules,
                    states: machine.states,
                    bytes: machine.bytes,
                });
            }
            opcode => machine.step(opcode)?,
        }
        machine.bytes += STEP_BYTES;
        limit.check(machine.bytes).map_err(io::Error::other)?;
    }
}

struct Machine<'a, R> {
    input: &'a mut R,
    objects: Heap,
    stack: Vec<Id>,
    /// The stack's height at each MARK.
    marks: Vec<usize>,
    memo: Memo,
    modules: HashSet<Id>,
    states: HashMap<Id, Id>,
    bytes: usize,
}

impl<R: BufRead> Machine<'_, R> {
    /// The comments give the opcodes' names in Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> io::Result<()> {
        let object = match opcode {
            0x80 => return self.number(1).map(drop),     // PROTO
            0x95 => return self.number(8).map(drop),     // FRAME
            b'0' => return self.pop().map(drop),         // POP
            b'b' => return self.build(),                 // BUILD
            b'1' => return self.pop_to_mark().map(drop), // POP_MARK
            b'(' | b'2' | b'q' | b'r' | 0x94 | b'h' | b'j' => return self.refer(opcode),
            b'a' => return self.pop_many(1).and_then(|item| self.add(item)), // APPEND
            b's' => return self.pop_many(2).and_then(|pair| self.add(pair)), // SETITEM
            b'e' | b'u' | 0x90 => return self.pop_to_mark().and_then(|items| self.add(items)), // APPENDS, SETITEMS, ADDITEMS

            b'N' | 0x88 | 0x89 => Object::Other, // NONE, NEWTRUE, NEWFALSE
            b'G' => self.skip(8)?,               // BINFLOAT
            b'I' | b'L' => self.line()?.trim_end_matches('L').parse().map_or(Object::Other, Object::Int), // INT, LONG
            b'K' => Object::Int(self.number(1)? as i64), // BININT1
            b'M' => Object::Int(self.number(2)? as i64), // BININT2
            b'J' => self.signed(4)?,                     // BININT
            0x8a => self.number(1).and_then(|len| self.signed(len))?, // LONG1
            0x8b => self.number(4).and_then(|len| self.signed(len))?, // LONG4
            b'U' | b'C' | 0x8c => self.text(1)?,         // SHORT_BINSTRING, SHORT_BINBYTES, SHORT_BINUNICODE
            b'T' | b'B' | b'X' => self.text(4)?,         // BINSTRING, BINBYTES, BINUNICODE
            0x8d | 0x8e | 0x96 => self.text(8)?,         // BINUNICODE8, BINBYTES8, BYTEARRAY8

            b')' | b']' | 0x8f => Object::List(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET
            0x85..=0x87 => Object::List(self.pop_many((opcode - 0x84).into())?), // TUPLE1 to TUPLE3
            b't' | b'l' | 0x91 => Object::List(self.pop_to_mark()?), // TUPLE, LIST, FROZENSET
            b'}' => Object::Dict(Vec::new()),               // EMPTY_DICT
            b'd' => Object::Dict(self.pop_to_mark()?),      // DICT

            b'c' => global(&self.line()?, &self.line()?)?, // GLOBAL
            0x93 => self.global()?,                        // STACK_GLOBAL
            b'R' | 0x81 => self.call(2)?,                  // REDUCE, NEWOBJ
            0x92 => self.call(3)?,                         // NEWOBJ_EX
            b'Q' => Object::Persistent(self.pop()?),       // BINPERSID
            _ => return Err(invalid(format!("its pickle has the unknown opcode {opcode:#04x}"))),
        };
        self.bytes += OBJECT_BYTES
            + match &object {
                Object::Text(text) | Object::Global(text) => text.len(),
                Object::List(items) | Object::Dict(items) => ITEM_BYTES * items.len(),
                _ => 0,
            };
        self.stack.push(self.objects.push(object).map_err(too_large)?);
        Ok(())
    }

    /// Records an object's state, which also shows whether the object is a module, whatever its class.
    fn build(&mut self) -> io::Result<()> {
        /// A module's state has `_parameters` near its start, and a shared state must not be searched at length each time.
        const SEARCHED_ITEMS: usize = 64;
        let state = self.pop()?;
        self.states.insert(self.top()?, state);
        let is_mark = |key: &Id| matches!(self.objects.get(*key), Object::Text(key) if key == "_parameters");
        if matches!(self.objects.get(state), Object::Dict(items) if items.iter().take(SEARCHED_ITEMS).any(is_mark))
        {
            self.modules.insert(self.top()?);
        }
        Ok(())
    }

    /// Runs the opcodes that mark the stack, duplicate its top, or use the memo.
    fn refer(&mut self, opcode: u8) -> io::Result<()> {
        let key = match opcode {
            b'q' | b'h' => self.number(1)?, // BINPUT, BINGET
            b'r' | b'j' => self.number(4)?, // LONG_BINPUT, LONG_BINGET
            _ => self.memo.len(),           // MEMOIZE
        };
        match opcode {
            b'(' => self.marks.push(self.stack.len()), // MARK
            b'2' => self.stack.push(self.top()?),      // DUP
            b'h' | b'j' => self.stack.push(self.memo.get(key).ok_or_else(malformed)?),
            _ => self.memo.insert(key, self.top()?),
        }
        Ok(())
    }

    fn number(&mut self, len: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..len])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn signed(&mut self, len: u64) -> io::Result<NewObject> {
        let Some(spare) = 8u64.checked_sub(len).map(|bytes| 8 * bytes as u32) else { return self.skip(len) };
        Ok(Object::Int((self.number(len as usize)?.unbounded_shl(spare) as i64).unbounded_shr(spare)))
    }

    fn skip(&mut self, len: u64) -> io::Result<NewObject> {
        let skipped = io::copy(&mut self.input.take(len), &mut io::sink())?;
        if skipped == len { Ok(Object::Other) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    /// Reads text whose length comes first, in `width` bytes.
    fn text(&mut self, width: usize) -> io::Result<NewObject> {
        let len = self.number(width)?;
        if len > MAX_TEXT_BYTES {
            return self.skip(len);
        }
        let mut bytes = vec![0; len as usize];
        self.input.read_exact(&mut bytes)?;
        Ok(String::from_utf8(bytes).map_or(Object::Other, Object::Text))
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.input.take(MAX_TEXT_BYTES).read_line(&mut line)?;
        Ok(line.trim_end().to_owned())
    }

    fn top(&self) -> io::Result<Id> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop(&mut self) -> io::Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_many(&mut self, count: usize) -> io::Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(malformed)?))
    }

    fn pop_to_mark(&mut self) -> io::Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_many(count.ok_or_else(malformed)?)
    }

    fn add(&mut self, items: Vec<Id>) -> io::Result<()> {
        let target = self.top()?;
        self.objects.extend(target, &items).map_err(too_large)
    }

    fn global(&mut self) -> io::Result<NewObject> {
        let operands = self.pop_many(2)?;
        match (self.objects.get(operands[0]), self.objects.get(operands[1])) {
            (Object::Text(module), Object::Text(name)) => global(module, name),
            _ => Err(malformed()),
        }
    }

    fn call(&mut self, count: usize) -> io::Result<NewObject> {
        let operands = self.pop_many(count)?;
        if !matches!(self.objects.get(operands[0]), Object::Global(name) if DICTS.contains(&name)) {
            return Ok(Object::Call(operands[0], operands[1]));
        }
        // Python 2 passed the items as a list of pairs.
        let items = |id: &Id| if let Object::List(items) = self.objects.get(*id) { items } else { &[] };
        let listed = items(&operands[1]).first().map_or(&[][..], items);
        self.bytes += ITEM_BYTES * listed.len();
        let pairs = listed.iter().map(items).filter(|pair| pair.len() == 2);
        Ok(Object::Dict(pairs.flatten().copied().collect()))
    }
}

fn global(module: &str, name: &str) -> io::Result<NewObject> {
    NAME_BYTES.check(module.len() + name.len()).map_err(io::Error::other)?;
    Ok(Object::Global(format!("{module}.{name}")))
}

fn malformed() -> io::Error {
    invalid("its pickle refers to something that is not there")
}

fn too_large(_: TryFromIntError) -> io::Error {
    invalid("its pickle has more than 4 GiB of text")
}
