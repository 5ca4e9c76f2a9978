"""What users see and call: status, steering, decisions and the spider's hooks."""
