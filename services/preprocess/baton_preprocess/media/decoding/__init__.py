"""Turns a file's bytes into pixels or samples, whatever its label says, and checks their number first."""
