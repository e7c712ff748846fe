"""Works out which folders of a source are splits and which are classes."""
