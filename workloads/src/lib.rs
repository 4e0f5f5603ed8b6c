//! Small programs with known answers.
