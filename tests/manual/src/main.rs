//! The README's example, with the address taken from the command line.

include!(concat!(env!("OUT_DIR"), "/readme.rs"));
