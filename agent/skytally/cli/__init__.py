"""The command line. Thin: parse, call, print. Jobs are imported late, so that help is quick."""
