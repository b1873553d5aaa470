"""pFedHN."""
