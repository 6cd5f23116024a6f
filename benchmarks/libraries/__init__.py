"""One adapter per library, and the settings at which each is measured."""
