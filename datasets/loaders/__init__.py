"""From a path to a `Source`: what calls the readers, and then encodes what they return."""
