"""What lesson 19 supplies around the learner's functions: an engine, its two models, traffic, and HTTP."""
