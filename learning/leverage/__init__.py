"""One test over all that a table has released, so that no sum of sums is one patient's own.

Exact results are made of sums over columns such as "this term, within this cohort". With those of
this study and of all earlier releases in a matrix Z, a row a patient, a patient's leverage
h = z'(Z'Z)⁺z is 1 exactly when some combination of the sums is theirs alone, and at least 1/k in a
group of k that can be isolated. Chin and Özsoyoğlu, "Auditing and Inference Control in Statistical
Databases" (IEEE TSE, 1982), audit sums in the same way, for h = 1.
"""
