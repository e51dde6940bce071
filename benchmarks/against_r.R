# The pooled answers for against_r.py. Each line of output is an analysis, a figure's name, its
# value, and the unit in which a gap is measured: a standard error, or a test statistic itself.
suppressMessages(for (p in c("survival", "lme4", "MASS", "brglm2", "survey", "pROC", "metafor"))
  library(p, character.only = TRUE))

say <- function(analysis, names, values, units = values)
  write.table(data.frame(analysis, names, values, units), row.names = FALSE, col.names = FALSE,
              sep = ",", qmethod = "double")

terms_of <- function(analysis, b, v) {
  term <- sub("^g$", "g=1", gsub("[()]", "", names(b)))
  se <- sqrt(diag(as.matrix(v)))[seq_along(b)]
  say(analysis, paste("coefficients", term, rep(c("estimate", "std_error"), each = length(b))),
      c(b, se), c(se, se))
}
fitted_by <- function(analysis, m) terms_of(analysis, coef(m), vcov(m))
wald <- function(m, terms) drop(coef(m)[terms] %*% solve(vcov(m)[terms, terms], coef(m)[terms]))

mixed <- function(analysis, formula, d, family = NULL) {
  tight <- glmerControl("bobyqa", optCtrl = list(rhoend = 1e-9))
  m <- if (is.null(family)) lmer(formula, d) else glmer(formula, d, family, tight, nAGQ = 11)
  terms_of(analysis, fixef(m), vcov(m))
  sd <- sqrt(VarCorr(m)$site[1])
  say(analysis, "site_sd", sd, max(sd, 0.01) / sqrt(2 * ngrps(m)))  # its least possible error
}

standardised <- function(analysis, m, d, subgroup = NULL) {
  risks <- function(b) sapply(0:1, function(a)
    mean(plogis(model.matrix(formula(m), transform(d, arm = a)) %*% b)))
  for (measure in c("risk_ratio", "risk_difference")) {
    link <- if (measure == "risk_ratio") log else identity
    effect <- function(b) diff(link(risks(b)))
    slope <- numDeriv::grad(effect, coef(m))
    se <- drop(sqrt(slope %*% vcov(m) %*% slope))
    ends <- effect(coef(m)) + c(0, -1, 1) * qnorm(0.975) * se
    if (measure == "risk_ratio") { ends <- exp(ends); se <- se * ends }
    name <- paste(c("effects", measure, "arm", subgroup), collapse = " ")
    say(analysis, paste(name, c("estimate", "ci_low", "ci_high")), ends, se)
  }
}

# A linear model under estimated weights, with the errors of the two models' stacked equations.
weighted <- function(analysis, d, tilt) {
  ps <- glm(arm ~ x + z + g, binomial, d)
  weights_at <- function(b) {
    p <- drop(plogis(model.matrix(ps) %*% b))
    tilt(p) / ifelse(d$arm == 1, p, 1 - p)
  }
  fit <- function(b) lm(y ~ arm, cbind(d, weight = weights_at(b)), weights = weight)
  m <- fit(coef(ps))
  own <- (model.matrix(m) * weights(m) * resid(m)) %*% summary(m)$cov.unscaled
  drift <- numDeriv::jacobian(function(b) coef(fit(b)), coef(ps), "simple", NULL, list(eps = 1e-8))
  moved <- (model.matrix(ps) * (d$arm - fitted(ps))) %*% vcov(ps) %*% t(drift)
  terms_of(analysis, coef(m), crossprod(own + moved) * nrow(d) / (nrow(d) - 1))
}

scored <- function(analysis, prefix, b, eta) {
  r <- roc(b, eta, direction = "<", quiet = TRUE)
  say(analysis, paste0(prefix, "auroc", c("_ci_low", "", "_ci_high")), c(ci.auc(r)), sqrt(var(r)))
  both <- rbind(coef(summary(glm(b ~ eta, binomial)))[2, ],
                coef(summary(glm(b ~ offset(eta), binomial))))
  say(analysis, paste0(prefix, "calibration_", c("slope", "intercept")), both[, 1], both[, 2])
  squares <- (b - plogis(eta))^2
  say(analysis, paste0(prefix, "brier"), mean(squares), sd(squares) / sqrt(length(b)))
}

every_method <- function(d) {
  d$bend <- Hmisc::rcspline.eval(d$x, c(55, 65, 80))[, 1]
  m <- glm(b ~ x + bend + z + arm + g + arm:z, binomial, d, epsilon = 1e-12)
  terms_of("spline", setNames(coef(m), sub("bend", "s'", sub("^x$", "s", names(coef(m))))), vcov(m))
  say("spline", c("tests s chi2", "tests s, non-linear chi2", "tests z:arm chi2"),
      c(wald(m, c("x", "bend")), wald(m, "bend"), wald(m, "z:arm")))

  f <- function(y, more = "") as.formula(paste(y, "~ x + z + arm + g", more))
  standardised("treatment", glm(f("b"), binomial, d), d)
  m <- glm(f("b", "+ arm:g"), binomial, d)
  for (level in 0:1) standardised("treatment", m, d[d$g == level, ], paste0("g=", level))
  say("treatment", "tests arm:g chi2", wald(m, "arm:g"))

  m <- lm(f("y", "+ factor(site)"), d)
  terms_of("fixed_sites", coef(m)[2:5], vcov(m)[2:5, 2:5])
  d$rest <- drop(as.matrix(d[c("x", "z", "g")]) %*% coef(m)[c("x", "z", "g")])
  own <- sapply(split(d, d$site), function(s)
    c(coef(one <- lm(y ~ arm + offset(rest), s))[2], summary(one)$cov.unscaled[2, 2]))
  say("fixed_sites", "heterogeneity mean_difference arm chi2",
      rma(own[1, ], own[2, ] * sigma(m)^2, method = "DL")$QE)

  mixed("random_linear", f("y", "+ (1 | site)"), d)
  mixed("random_logistic", f("b", "+ (1 | site)"), d, binomial)
  mixed("random_poisson", f("n", "+ (1 | site)"), d, poisson)
  fitted_by("negative_binomial", glm.nb(f("n"), d))
  m <- polr(f("factor(o)"), d, Hess = TRUE, control = list(reltol = 1e-14))
  terms_of("ordinal", coef(m), vcov(m))
  fitted_by("firth", glm(f("b"), binomial, d, method = brglmFit, type = "AS_mean"))
  fitted_by("offset", glm(f("b", "+ offset(w)"), binomial, d))

  fitted_by("weights", svyglm(f("b"), svydesign(~1, weights = ~w, data = d), family = quasibinomial))
  fitted_by("weighted_cox", coxph(f("Surv(time, event == 1)", "+ strata(site)"), d,
                                  weights = w, robust = TRUE))
  weighted("ate", d, function(p) 1)
  weighted("att", d, function(p) p)
  weighted("overlap", d, function(p) p * (1 - p))

  m <- coxph(Surv(entry, exit, event == 1) ~ z + arm + strata(site, g), d)
  fitted_by("cox", m)
  test <- cox.zph(m, "identity")$table
  say("cox", paste("ph_test", rownames(test), "chi2"), test[, "chisq"])
  curves("incidence", d, c(1000, 2000))
  say("incidence", "log_rank 1 chi2", survdiff(Surv(time, event == 1) ~ g, d)$chisq)
  s <- summary(survfit(Surv(time, event == 1) ~ g, d, weights = w, robust = TRUE,
                       conf.type = "log-log"), c(1000, 2000))
  say("weighted_curves", outer(paste("kaplan_meier", s$strata, s$time),
                               c("survival", "ci_low", "ci_high"), paste)[TRUE],
      c(s$surv, s$lower, s$upper), s$std.err)

  scored("validate", "", d$b, -2 + 0.02 * d$x + 0.5 * d$z)
  eta <- unsplit(lapply(split(d, d$site), function(s)
    predict(glm(f("b"), binomial, d[d$site != s$site[1], ]), s)), d$site)
  scored("without_each_silo", "cv_", d$b, eta)
}

curves <- function(analysis, d, times, by = "g") {
  s <- summary(survfit(reformulate(by, "Surv(time, factor(event))"), d, conf.type = "log-log"), times)
  name <- paste("cumulative_incidence", if (by == "1") "overall" else s$strata, 1, s$time)
  say(analysis, outer(name, c("incidence", "ci_low", "ci_high"), paste)[TRUE],
      c(s$pstate[, 2], s$lower[, 2], s$upper[, 2]), s$std.err[, 2])
}
