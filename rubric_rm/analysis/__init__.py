"""Results as intervals, findings and pages."""
