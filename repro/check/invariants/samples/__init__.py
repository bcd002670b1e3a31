"""The samples are shared out: no replica repeats the data of another, and none is lost."""
