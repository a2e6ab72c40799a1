//! The wire formats, against bytes that Apache's Java classes wrote and against hostile input.

mod compression;
mod decoders;
mod fastjson;
mod frames;
mod generated;
mod records;
mod samples;
