"""What the callbacks for Lightning's and transformers' trainers have in common."""
