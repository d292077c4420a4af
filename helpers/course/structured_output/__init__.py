"""What lesson 18 hands to the learner: state machines, and the text of each token."""
