# Weighted analyses of the pooled rows, for r_weights.py. Each fit gives estimates and their
# influences, a row for each row that has weight.
suppressMessages({library(survey); library(survival); library(MASS); library(sandwich)})
d <- read.csv(file("stdin"))
d$grade <- factor(d$grade)
confounders <- treated ~ age + dose + arm
propensity <- glm(confounders, binomial, d, epsilon = 1e-14)
z <- model.matrix(propensity)

weights_at <- function(gamma, estimand) {
  p <- plogis(drop(z %*% gamma))
  switch(estimand, ate = 1, att = p, overlap = p * (1 - p)) / ifelse(d$treated, p, 1 - p)
}
kept <- function(trim) pmin(fitted(propensity), 1 - fitted(propensity)) >= trim

# Estimates, and each patient's influence on them. With a propensity, that includes their influence
# through its coefficients, by numerical derivatives of the whole weighted fit.
influences <- function(fit, estimand, trim = 0, by = seq_len(nrow(d))) {
  at <- function(gamma) {
    switch(estimand, column = d$w, none = d$w * 0 + 1, weights_at(gamma, estimand) * kept(trim))
  }
  of <- function(gamma) {w <- at(gamma); e <- d[w > 0, ]; e$w <- w[w > 0]; suppressWarnings(fit(e))}
  found <- of(coef(propensity))
  own <- matrix(0, nrow(d), length(found$estimate))
  own[at(coef(propensity)) > 0, ] <- found$influence
  if (!estimand %in% c("column", "none")) {
    slopes <- sapply(seq_len(ncol(z)), function(j) {
      h <- 1e-3 * sqrt(vcov(propensity)[j, j]) * (seq_len(ncol(z)) == j)
      (of(coef(propensity) + h)$estimate - of(coef(propensity) - h)$estimate) / (2 * h[j])
    })
    own <- own + estfun(propensity) %*% vcov(propensity) %*% t(matrix(slopes, ncol = ncol(z)))
  }
  list(estimate = unname(found$estimate), own = rowsum(own, by),
       n = length(unique(by[at(coef(propensity)) > 0])))
}
# `corrected` is survey's factor of n / (n - 1).
errors <- function(..., corrected = TRUE) {
  r <- influences(...)
  list(r$estimate, sqrt(colSums(r$own^2) * if (corrected) r$n / (r$n - 1) else 1))
}
chi2 <- function(...) {
  r <- influences(...)
  list(drop(r$estimate %*% solve(crossprod(r$own), r$estimate)))
}

svy <- function(f, family) function(e) {
  design <- svydesign(~1, weights = ~w, data = e)
  m <- svyglm(f, design, family = family, epsilon = 1e-14)
  influence <- (model.matrix(m) * resid(m, "working") * m$weights) %*% m$naive.cov
  stopifnot(all.equal(crossprod(influence) * nrow(e) / (nrow(e) - 1), vcov(m), 1e-6, check.attributes = FALSE))
  list(estimate = coef(m), influence = influence)
}
without <- function(fit, pattern) function(e) {
  r <- fit(e); k <- !grepl(pattern, names(r$estimate))
  list(estimate = r$estimate[k], influence = r$influence[, k])
}
# The log risk ratio and the risk difference, over the weighted rows, which are taken as given.
standardised <- function(f) function(e) {
  r <- svy(f, quasibinomial)(e)
  under <- lapply(0:1, function(t) {
    x <- model.matrix(f, transform(e, treated = t)); p <- plogis(drop(x %*% r$estimate))
    list(risk = weighted.mean(p, e$w), slope = colSums(x * e$w * p * (1 - p)) / sum(e$w))
  })
  a <- under[[1]]; b <- under[[2]]
  slopes <- cbind(b$slope / b$risk - a$slope / a$risk, b$slope - a$slope)
  list(estimate = c(log(b$risk / a$risk), b$risk - a$risk), influence = r$influence %*% slopes)
}
overdispersed <- function(e) {
  m <- glm.nb(poisson ~ treated + age, e, weights = w, epsilon = 1e-13, maxit = 100)
  list(estimate = coef(m), influence = estfun(m) %*% bread(m) / nrow(e))
}
ordered <- function(e) {
  m <- ordinal::clm(grade ~ treated, data = e, weights = w, gradTol = 1e-10)
  logs <- function(b) {
    eta <- b[length(b)] * e$treated; cuts <- c(-Inf, b[-length(b)], Inf); k <- as.integer(e$grade)
    log(plogis(cuts[k + 1] - eta) - plogis(cuts[k] - eta))
  }
  list(estimate = coef(m), influence = e$w * numDeriv::jacobian(logs, coef(m)) %*% vcov(m))
}
cox <- function(f) function(e) {
  environment(f) <- environment()
  m <- coxph(f, e, weights = w, eps = 1e-11)
  list(estimate = coef(m), influence = as.matrix(residuals(m, "dfbeta", weighted = TRUE)))
}
# The score for treated * time, less what the fitted term takes up, on rows split at every event.
proportional <- function(e) {
  m <- coxph(Surv(time, event) ~ treated + strata(site), e, weights = w, eps = 1e-11)
  e$row <- seq_len(nrow(e))
  s <- survSplit(Surv(time, event) ~ ., e, cut = unique(e$time[e$event == 1]))
  s$timed <- s$treated * s$time
  m <- coxph(Surv(tstart, time, event) ~ treated + timed + strata(site), s, weights = w,
             init = c(coef(m), 0), iter.max = 0, robust = FALSE)
  information <- solve(m$var)
  scores <- rowsum(residuals(m, "score", weighted = TRUE), s$row)
  list(estimate = sum(scores[, 2]),
       influence = scores[, 2] - scores[, 1] * information[1, 2] / information[1, 1])
}
# Each arm's curve at `times`: the log of survival, or the incidence of the first cause.
curves <- function(f, times) function(e) {
  e$id <- seq_len(nrow(e)); environment(f) <- environment()
  found <- list(estimate = NULL, influence = NULL)
  for (group in 0:1) {
    m <- survfit(f, e, weights = w, id = id, subset = treated == group, influence = TRUE)
    k <- findInterval(times, m$time); own <- matrix(0, nrow(e), length(times))
    if (is.null(m$pstate)) {
      estimate <- log(m$surv[k])
      own[e$treated == group, ] <- t(t(m$influence.surv[, k]) / m$surv[k])
      stopifnot(all.equal(sqrt(colSums(own^2)), m$std.err[k] / m$surv[k]))
    } else {
      estimate <- m$pstate[k, 2]
      own[e$treated == group, ] <- m$influence.pstate[, k + 1, 2] * e$w[e$treated == group]
      stopifnot(all.equal(sqrt(colSums(own^2)), m$std.err[k, 2]))
    }
    found <- list(estimate = c(found$estimate, estimate), influence = cbind(found$influence, own))
  }
  found
}
log_rank <- function(f) function(e) {
  environment(f) <- environment()
  m <- coxph(f, e, weights = w, ties = "breslow", iter.max = 0)
  scores <- as.matrix(residuals(m, "score", weighted = TRUE))
  list(estimate = colSums(scores), influence = scores)
}
greenwood <- function(times) {
  m <- summary(survfit(Surv(entry, time, event) ~ treated, d), times)
  list(log(m$surv), m$std.err / m$surv)
}
medians <- function(w) {
  m <- survfit(Surv(entry, time, event) ~ treated, d, weights = w, id = seq_len(nrow(d)),
               subset = w > 0, robust = TRUE, conf.type = "log-log")
  list(c(t(sapply(quantile(m, 0.5), c))))
}
balance <- function(w) {
  x <- z[, -1]; t <- d$treated == 1
  spread <- function(v) if (all(v %in% 0:1)) mean(v) * (1 - mean(v)) else var(v)
  sd <- sqrt((apply(x[t, ], 2, spread) + apply(x[!t, ], 2, spread)) / 2)
  gap <- function(w) apply(x, 2, function(v) weighted.mean(v[t], w[t]) - weighted.mean(v[!t], w[!t]))
  list(gap(w * 0 + 1) / sd, gap(w) / sd, tapply(w, t, function(w) sum(w)^2 / sum(w^2)))
}

say <- function(name, values) for (v in values) cat(name, format(v, digits = 10), "\n")
