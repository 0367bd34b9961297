"""The one result type, its public views, and the records that are saved. The pass rule and the messages are in Rust."""
