# Figures that others have published. `oodlib.studies.published(name)` returns an entry's `figures`.
# `source` is a key of book/references.bib. `where` says what they measure, and where we read them.

# pairs

tajwar_setup:
  source: tajwar2021
  where: The count of pairs is in the abstract, and the rest in the authors' code, rounded.
  figures: {pairs: 16, epochs: 200, pod_steps: 19500, temperatures: 4, noises: 11}

tajwar_counts:
  source: tajwar2021
  where: >-
    Pairs on which a is ahead of b, with full and with low data, from a draft table in the authors'
    repository, which they later deleted. It does not say whether the detectors are tuned.
    Its "CP" is POD without fine-tuning, by the repository's README.
  figures:
    - {a: odin_no_noise, b: msp, full: 14, low: 13}
    - {a: mahalanobis, b: msp, full: 14, low: 7}
    - {a: mahalanobis, b: odin_no_noise, full: 12, low: 3}
    - {a: pod, b: msp, full: 13, low: 13}
    - {a: pod, b: odin_no_noise, full: 12, low: 3}
    - {a: pod, b: mahalanobis, full: 4, low: 10}

openood_auroc:
  source: zhang2023
  where: Near-OOD AUROC (%) on a ResNet-18, in the benchmark's results for version 1.5.
  figures:
    - {id: cifar10, detector: msp, near: 88.03}
    - {id: cifar10, detector: mahalanobis, near: 84.20}
    - {id: cifar100, detector: msp, near: 80.27}
    - {id: cifar100, detector: mahalanobis, near: 58.69}

# fusion

densenet_auroc:
  source: ling2025
  where: >-
    AUROC (%) in Table 4, which its authors measured on the same two checkpoint files as ours. We
    quote the detectors whose settings are our defaults.
  figures:
    - {network: densenet_cifar10, detector: msp, textures: 88.24, svhn: 93.56}
    - {network: densenet_cifar10, detector: max_logit, textures: 86.65, svhn: 94.32}
    - {network: densenet_cifar10, detector: energy, textures: 86.56, svhn: 94.19}
    - {network: densenet_cifar10, detector: react, textures: 68.08, svhn: 66.05}
    - {network: densenet_cifar10, detector: vim, textures: 96.18, svhn: 98.45}
    - {network: densenet_cifar100, detector: msp, textures: 71.20, svhn: 75.19}
    - {network: densenet_cifar100, detector: max_logit, textures: 71.14, svhn: 81.42}
    - {network: densenet_cifar100, detector: energy, textures: 70.99, svhn: 81.30}
    - {network: densenet_cifar100, detector: react, textures: 67.15, svhn: 69.13}
    - {network: densenet_cifar100, detector: vim, textures: 95.89, svhn: 93.57}

# ranks

rankood_near_auroc:
  source: denipitiyage2025
  where: Near-OOD AUROC (%), as a mean over the ID sets. Second-hand, from a summary of the paper.
  figures: {rankood: 85.39, logit_norm: 84.49, excel: 83.33, outlier_exposure: 89.32}

rankood_near_fpr95:
  source: denipitiyage2025
  where: Near-OOD FPR@95 (%), as a mean over the ID sets. Second-hand, from a summary of the paper.
  figures: {rankood: 44.79, logit_norm: 49.56}

rankood_imagenet_fpr95:
  source: denipitiyage2025
  where: >-
    Near-OOD FPR@95 (%) with ImageNet-200 as ID. The relative gain (%) is in the abstract, and the
    rates are second-hand, from a summary of the paper.
  figures: {rankood: 50.05, outlier_exposure: 52.30, relative_gain: 4.3}

rankood_cost:
  source: denipitiyage2025
  where: An epoch's extra time (%) over LogitNorm's. Second-hand, from a summary of the paper.
  figures: {extra: 34}

rankood_epochs:
  source: denipitiyage2025
  where: >-
    Epochs of training. RankOOD's are given for all three ID sets, and for the two CIFAR sets.
    Second-hand, from a summary of the paper.
  figures: {rankood: 300 to 500, rankood_cifar: 500, rivals: 90 to 100}

# cures

cures:
  source: li2025
  where: >-
    From the text of the extended version. Outlier exposure loses more than this accuracy (%) on
    corrupted CIFAR. The AUROCs (%) are those of a diffusion model's loss, on two OOD sets.
  figures: {accuracy_lost: 10, diffusion_aurocs: [46.2, 69.4]}

cures_laplace:
  source: li2025
  where: >-
    From the text of the extended version. AUROC (%) of last-layer Laplace with the fewest and with
    the most training images, and of the trained head alone.
  figures: {fewest: 30, most: 10000, with_fewest: 76.9, with_most: 74.1, without: 73.5}

# irreducible

wrong_questions:
  source: li2025
  where: >-
    From the text of the extended version, in points. The oracle's error is on ImageNet against
    ImageNet-OOD, and the gain is that of Mahalanobis after PCA: the paper finds more than each.
    MSP's AUROC is a ResNet-50's on striped textures. The FPR@95 is the mean of the logit scores.
  figures: {oracle_error: 5, pca_gain: 10, msp_on_stripes: 48.4, logit_fpr95: 66.5}

# foundation

zero_shot_imagenet:
  source: jiang2024
  where: >-
    From summaries of the paper. Mean AUROC (%) with CLIP ViT-B/16, ImageNet as ID, and four far
    OOD sets.
  figures: {mcm: 90.8, neglabel: 94.2}

clip_overlap:
  source: radford2021
  where: >-
    From the paper's analysis of overlap. The median share (%) of a test set that has a near copy
    among CLIP's training images, and the number of sets.
  figures: {median: 2.2, sets: 35}

# discrepancy

mcd_results:
  source: yu2019
  where: >-
    The range of AUROC (%) over the paper's pairs, the points of accuracy lost, roughly, and a pool
    with few OOD images on which MCD still works.
  figures: {least_auroc: 99.6, most_auroc: 100, accuracy_lost: 5, few_ood: 500, among_id: 9000}

mcd_code:
  source: yu2019
  where: Worked out from the schedule of the authors' code. The updates and draws are rounded.
  figures: {updates: 7800, pool_images: 18000, draws_per_image: 28}

openood_pool_methods:
  source: zhang2023
  where: Near-OOD AUROC (%) on CIFAR-10, in the benchmark's results for version 1.5.
  figures: {msp_near: 88.03, mcd_near: 91.03, outlier_exposure_near: 94.82}
