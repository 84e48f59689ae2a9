"""Shows a run from its folder alone: its status, a report, and the curves in a tracker."""
