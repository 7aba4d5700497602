from bench_runner.data.spec import CustomData, Hdf5Data, ImageFolderData, SegmentationData, SyntheticData, ZipData

__all__ = ["CustomData", "Hdf5Data", "ImageFolderData", "SegmentationData", "SyntheticData", "ZipData"]
