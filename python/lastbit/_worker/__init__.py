"""The process in which a sweep runs the code under test."""
