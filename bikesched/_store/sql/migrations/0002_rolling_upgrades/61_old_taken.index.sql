DROP INDEX bikesched_steps_taken;
