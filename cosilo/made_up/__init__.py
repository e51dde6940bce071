"""Made-up silos that fit a study, so that it can be rehearsed before anyone is asked."""
