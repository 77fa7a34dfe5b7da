"""Reading and writing labelled image datasets in the common annotation formats."""
