//! The host command's logic.
