"""What skl2onnx exports with its default options, against ONNX Runtime."""

import functools
import warnings

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import (
    cluster,
    compose,
    decomposition,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline

from tests.support.classical import ON_EVERY_DEVICE, assert_same, peer, text

ROWS, TRAINING_ROWS = 190, 120
NAMES = np.array(["ant", "bee", "çat", "dog", "eel"])
DOCUMENTS = [
    "The quick brown fox jumps over the lazy dog.",
    "A lazy, LAZY afternoon: the dog sleeps",
    "Stocks fell 3% on Monday; bonds rose",
    "Bonds and stocks rose in the café on Tuesday",
    "the fox and the dog_house",
    "Monday's markets: stocks, stocks, stocks!",
]


def scaled(model):
    return make_pipeline(preprocessing.StandardScaler(), model)


def columns():
    encoder = preprocessing.OneHotEncoder(sparse_output=False)
    return compose.make_column_transformer(
        (preprocessing.RobustScaler(), [0, 1, 2]), (encoder, [5])
    )


# A name that starts with "missing" gets NaNs. These need no host.
CLASSIFIERS = {
    "missing logistic": make_pipeline(
        impute.SimpleImputer(), scaled(linear_model.LogisticRegression())
    ),
    "linear svc": svm.LinearSVC(),
    "svc": scaled(svm.SVC()),
    "svc with probabilities": svm.SVC(probability=True, random_state=0),
    "missing forest": ensemble.RandomForestClassifier(19, random_state=0),
    "boosting": ensemble.GradientBoostingClassifier(n_estimators=9, random_state=0),
    "missing histogram boosting": ensemble.HistGradientBoostingClassifier(max_iter=9),
    "mlp": scaled(neural_network.MLPClassifier((9,), max_iter=20, random_state=0)),
    "naive bayes": naive_bayes.GaussianNB(),
}
REGRESSORS = {
    "ridge": linear_model.Ridge(),
    "svr": scaled(svm.SVR()),
    "polynomial svr": scaled(svm.SVR(kernel="poly", coef0=0.5)),
    "tree": tree.DecisionTreeRegressor(random_state=0),
    "missing forest": ensemble.RandomForestRegressor(8, random_state=0),
    "boosting": ensemble.GradientBoostingRegressor(n_estimators=17, random_state=0),
    "missing histogram boosting": ensemble.HistGradientBoostingRegressor(max_iter=9),
    "mlp": neural_network.MLPRegressor(hidden_layer_sizes=(9,), max_iter=20, random_state=0),
    "columns": make_pipeline(columns(), linear_model.LinearRegression()),
}
OTHERS = {
    "neighbours": neighbors.KNeighborsClassifier(),
    "bernoulli bayes": naive_bayes.BernoulliNB(),
    "adaboost": ensemble.AdaBoostClassifier(n_estimators=3, random_state=0),
    "sigmoid svc": scaled(svm.NuSVC(kernel="sigmoid", probability=True, random_state=0)),
    "one class": svm.OneClassSVM(),
    "isolation forest": ensemble.IsolationForest(n_estimators=2, random_state=0),
    "k-means": cluster.KMeans(3, random_state=0),
    "transforms": make_pipeline(
        feature_selection.SelectKBest(k=4),
        decomposition.PCA(3),
        preprocessing.Normalizer(),
        preprocessing.MinMaxScaler(),
        preprocessing.Binarizer(threshold=0.4),
    ),
}
GROUPS = {"classifier": CLASSIFIERS, "regressor": REGRESSORS, "other": OTHERS}
OPSETS = {"": 21, "ai.onnx.ml": 3}


@functools.cache
def exported(group, name, classes=3, dtype="float32"):
    """The model, and rows of which some are new to it. Three classes have text labels."""
    random = np.random.default_rng(0)
    x = random.normal(0, [1, 2, 0.5, 3, 1, 1], (ROWS, 6))
    x[:, 5] = random.integers(0, 4, ROWS)
    y = x[:, 0] + x[:, 1] * x[:, 2] + x[:, 5] / 2 + random.normal(0, 0.3, ROWS)
    if group != "regressor":
        y = y.argsort().argsort() * classes // ROWS
        y = NAMES[y] if classes == 3 else 3 * y + 2
    if name.startswith("missing"):
        x[random.random(x.shape) < 0.1] = np.nan
    x = x.astype(dtype)
    with warnings.catch_warnings(action="ignore"):
        model = GROUPS[group][name].fit(x[:TRAINING_ROWS], y[:TRAINING_ROWS])
        return to_onnx(model, x[:1], target_opset=OPSETS if "isolation" in name else None), x


def check(engine, model, x, **options):
    loaded = engine.load(model, **options)
    for rows in (x, x[-1:]):
        assert_same(loaded.run({"X": rows}), peer(model, {"X": rows}))
    assert all(len(y) == 0 for y in loaded.run({"X": x[:0]}).values())


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", CLASSIFIERS)
@ON_EVERY_DEVICE
def test_a_classifier_runs_in_kernels(engine, name, classes):
    check(engine, *exported("classifier", name, classes), fallback=False)


@pytest.mark.parametrize("name", REGRESSORS)
@ON_EVERY_DEVICE
def test_a_regressor_runs_in_kernels(engine, name):
    check(engine, *exported("regressor", name), fallback=False)


@pytest.mark.parametrize("engine", ["opencl"], indirect=True)
@pytest.mark.parametrize("name", ["missing logistic", "svc with probabilities", "missing forest"])
def test_one_of_each_family_on_opencl(engine, name):
    check(engine, *exported("classifier", name, 3), fallback=False)


def test_the_leaf_that_decides(cpu):
    """This export repeats a leaf's number for each class, and expects it to count once."""
    x = np.arange(6, dtype=np.float32)[:, None]
    fitted = tree.DecisionTreeClassifier().fit(x, [0, 0, 1, 1, 2, 2])
    model = to_onnx(fitted, x, options={"decision_leaf": True, "zipmap": False})
    assert cpu.load(model).run(x)["decision_leaf"].ravel().tolist() == fitted.apply(x).tolist()


@pytest.mark.parametrize("name", OTHERS)
def test_other_estimators(cpu, name):
    check(cpu, *exported("other", name))


@pytest.mark.parametrize("name", ["svc with probabilities", "missing forest"])
def test_more_classes_than_a_vector_has_lanes(cpu, name):
    check(cpu, *exported("classifier", name, 19), fallback=False)


@pytest.mark.parametrize("name", ["linear svc", "svc", "boosting"])
def test_integer_features(cpu, name):
    check(cpu, *exported("classifier", name, 2, "int64"), fallback=False)


@pytest.mark.parametrize("name", ["ridge", "mlp"])
def test_double_features(cpu, name):
    check(cpu, *exported("regressor", name, dtype="float64"))


@pytest.mark.parametrize(
    "vectoriser",
    [
        CountVectorizer(),
        CountVectorizer(binary=True, stop_words=["the", "and"]),
        CountVectorizer(analyzer="char", ngram_range=(1, 2)),
        TfidfVectorizer(ngram_range=(1, 3), sublinear_tf=True),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:The conversion of CountVectorizer")
def test_a_text_classifier(cpu, vectoriser):
    pipeline = make_pipeline(vectoriser, naive_bayes.MultinomialNB())
    pipeline.fit(DOCUMENTS, ["pets", "pets", "money", "money", "pets", "money"])
    model = to_onnx(pipeline, initial_types=[("X", StringTensorType([None]))])
    feed = {"X": text(*DOCUMENTS, "", "?", "ÉTÉ: a Dog buys BONDS")}
    assert_same(cpu.load(model).run(feed), peer(model, feed))


@pytest.mark.parametrize(
    "encoder",
    [
        preprocessing.OneHotEncoder(handle_unknown="ignore"),
        preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    ],
    ids=["one-hot", "ordinal"],
)
@ON_EVERY_DEVICE
def test_columns_of_text(engine, encoder):
    x = NAMES[np.random.default_rng(0).integers(0, 5, (30, 2))].astype(object)
    pipeline = make_pipeline(encoder, linear_model.LogisticRegression()).fit(x, x[:, 0] < "c")
    model = to_onnx(pipeline, initial_types=[("X", StringTensorType([None, 2]))])
    x[0, 1] = "yak"
    check(engine, model, x)


@ON_EVERY_DEVICE
def test_a_dict_of_features(engine):
    rows = [{"age": 3.0, "weight": 1.5}, {"age": 1.0, "legs": 4.0}, {"weight": 9.0}]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.Ridge())
    kind = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    model = to_onnx(pipeline.fit(rows, [1, 2, 4]), initial_types=[("X", kind)])
    loaded = engine.load(model)
    for row in (*rows, {"wings": 2.0}):
        assert_same(loaded.run({"X": row}), peer(model, {"X": row}))


def test_hashed_features(cpu):
    hasher = feature_extraction.FeatureHasher(8, input_type="string", dtype=np.float32)
    x = NAMES[:4].astype(object).reshape(-1, 2)
    model = to_onnx(hasher.fit(x), initial_types=[("X", StringTensorType([None, 2]))])
    assert_same(cpu.load(model).run({"X": x}), peer(model, {"X": x}))
