"""What Canvas, Moodle and Blackboard give an instructor, and what they take back."""
