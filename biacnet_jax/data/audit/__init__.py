"""The dataset audit: `biacnet check`, its contact sheets, and the detection of shortcuts."""
