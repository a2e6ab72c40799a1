//! The wire formats, against bytes that Apache's Java classes wrote and against hostile input.

mod compression;
mod fastjson;
mod frames;
mod generated;
mod records;

fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}
