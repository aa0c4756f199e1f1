//! Stores that follow one another, driven directly, with no broker around them.

mod cases;
mod history;
mod random;
mod replica;
mod upgrade;
