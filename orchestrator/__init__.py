"""From a suite to a plan, through an executor, into SQL; and the statistics on what is stored."""
